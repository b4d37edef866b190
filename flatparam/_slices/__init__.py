"""Naming entries of weights, and training only those entries. This works on plain tensors, and knows no FlatModule.

One sliced layer
----------------
Say that only rows 0 to 63 of a linear layer's weight are to train.

*Splitting.* selectors.py resolves ``select("weight")[:64]`` to a ``Piece``, which holds positions in the flat vector
(layout.py). Within its weight, the piece is a ``Region``, here a block of rows (_layers/regions.py). The weight is
frozen, and the rows get a small Parameter of their own, the *leaf*, which is what the optimizer sees. To *merge* is to
carry changes between the leaf and the weight, in either direction (leaves.py).

*Catching the call.* The layer still calls ``F.linear(x, self.weight, self.bias)``.

- ``net.split``: the flat model merges before each call, and makes a ``SliceHandler`` for the weight. The call runs
  under an ``InterceptMode``, which sees ``F.linear`` and finds that handler (_layers/intercept.py).
- ``fp.split``: an ordinary model has no such call, so the weight's class becomes ``SplitParameter``. Its
  ``__torch_function__`` sees ``F.linear``, merges, and makes the ``SliceHandler`` (split_parameter.py).

*Forward.* From here on the two are the same (gradients.py). The weight already holds the leaf's values, so a custom
Function runs the ordinary layer on it. The leaf is an extra input of that Function, which puts it into the graph.

*Backward.* The Function gives the input and the bias their usual gradients. The leaf gets ``grad[:, :64].T @ x``
(_layers/operations.py). The gradient of the whole weight is never computed.

*Any other use*, such as ``self.weight.norm()``, gets the weight as a differentiable function of the leaf. That is
exact too, but autograd then computes the whole gradient, from which the 64 rows are read.
"""
