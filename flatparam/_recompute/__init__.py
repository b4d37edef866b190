"""Differentiate a long loop in bounded memory, by running its steps again in the backward pass.

The algorithm
-------------
Forward (``Tape`` in ``tape.py``, which wraps a ``Step``):

1. At the start of a step, store a snapshot of the vector, the state and the carry if the schedule wants one
   (``snapshots.py``).
2. For each microstep, note the random generators, autocast, torch's defaults and the modules' train or eval modes
   (``forward_context.py``).
3. Run the microstep as ``mode="full"`` does, and trace its *subgraph*: the graph nodes that it makes, and the tensors
   that it *captures*, which are those that require grad and are no part of the step's start (``subgraph.py``).
4. Keep a *fingerprint*: a few sums of the results, and of what the nodes have saved on the way to the captured tensors
   (``fingerprint.py``).
5. Drop the subgraph. In its place put one ``RecomputeFunction`` node, which has an edge to each input and each captured
   tensor, and holds no activations. In the rare case that it cannot, keep the subgraph.

Backward, when autograd reaches that node (``Replayer.vjp`` in ``replayer.py``):

1. Load the nearest earlier snapshot and run forward to the start of this step, storing new snapshots on the way.
   Those steps are not checked, so a change in one shows as a mismatch in this one.
2. Run the microstep again in its forward context, and trace its subgraph again.
3. Raise if the fingerprint differs, for the gradient would be wrong.
4. Return the vector-Jacobian product (VJP) of the new subgraph. autograd takes it on from there.

Both runs use deterministic kernels, or a GPU's rounding alone would make them differ. With ``create_graph=True``, the
new subgraph is joined to the real inputs and kept, so higher derivatives are exact too. ``checkpoint.py`` uses the same
node for activation checkpoints inside a step.

Sources
-------
The snapshots follow a schedule that repeats the fewest steps:

- Griewank and Walther (2000), "Algorithm 799: Revolve", if the number of steps is known.
- Wang, Moin and Iaccarino (2009), "Minimal repetition dynamic checkpointing algorithm for unsteady adjoint
  calculation", if it is not.
"""
