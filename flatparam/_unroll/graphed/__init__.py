"""``compile=True`` and ``cuda_graph=True``: each microstep is one graph, and the whole loop is one autograd node.

A ``Graph`` (``graph.py``) is a microstep as a function of tensors, with its vector-Jacobian product (VJP). The VJP runs
the microstep again, so the backward pass needs its arguments, and none of its activations. Its arguments are the
microstep's own tensors, and those that the loss *captures*: it has them in its closure, or finds them in the model.

The algorithm
-------------
Forward (``runner.py``):

1. A *tracer* runs the microstep, and gives its graph. With ``compile=True`` that is ``torch.compile`` (``compiler.py``,
   ``traced_loss.py``), whose graph goes to Inductor (``inductor.py``). Otherwise the graph is the user's Python itself
   (``eager.py``). With ``cuda_graph=True``, either is then captured (``cuda_graphs.py``). A rate and a schedule's
   values go in as tensors.
2. A *binding* notes where each of the graph's arguments came from (``bindings.py``). A *signature* is everything about
   a microstep except its tensors' values. A later microstep of the same signature can run through the binding, and
   skip the tracer. With CUDA graphs it always does. With the compiler alone it does so only if the compiler's guards
   cannot fail: none of the user's Python runs between the steps, and the loss changes no Python object. Those guards
   take longer than a small model's step.
3. No step makes an autograd node. A tape keeps snapshots of the vector, the state and the carry, and each graph's
   other arguments (``tape.py``). When the loop ends, one node joins the results to all those arguments.

Backward, in that node: for each step from the last, reach its start from a snapshot, and run its VJP. The VJP also
gives a *fingerprint*: the loss and the gradient's norm. If both differ from those of the forward pass, it raises.
"""
