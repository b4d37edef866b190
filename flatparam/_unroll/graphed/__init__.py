"""``unroll(compile=True)``: each microstep is one compiled graph, and the whole loop is one autograd node.

The algorithm
-------------
Forward:

1. ``torch.compile`` traces ``run_microstep`` (``tracing.py``). Its guards give a change in the loss, the model or the
   batch's shape a graph of its own. A rate and a schedule's values go in as tensors.
2. That graph is compiled twice: as it is, and together with its vector-Jacobian product (VJP) (``graph.py``). So the
   backward pass needs a microstep's arguments, and none of its activations.
3. The guards of a small model take longer than its graph. So a *binding* notes where each of the graph's arguments came
   from (``bindings.py``). While none of the user's Python runs between the steps, the guards cannot fail for another
   microstep of the same *signature*, and that one runs through the binding alone (``runner.py``).
4. No step makes an autograd node. A tape keeps each graph's arguments, but for the vector, the state and the carry,
   which it has as snapshots (``tape.py``). When the loop ends, one node joins the results to all those arguments.

Backward, in that node: for each step from the last, reach its start from a snapshot, and run its VJP. The VJP also
gives the loss and the gradient's norm again, which must be those of the forward pass.
"""
