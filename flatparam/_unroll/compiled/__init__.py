"""``unroll(compile=True)``: the same loop, with ``torch.compile`` around ``run_microstep``.

1. ``step.py`` has the compiler trace a microstep. Its guards run at every step of the forward pass, so a change in the
   loss, the model or the batch's shape gets a graph of its own. A schedule's values go in as tensors.
2. ``graph.py`` is the compiler's backend. It compiles that graph twice: as it is, and together with its VJP. So the
   backward pass needs a microstep's arguments, and none of its activations.
3. In ``"full"`` mode an autograd node saves those arguments. In ``"recompute"`` mode the tape keeps all but the vector
   and the state, which come from the snapshots as usual (``tape.py``).
"""
