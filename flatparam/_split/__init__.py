"""Naming entries of weights, and training only those entries. This works on plain tensors, and knows no FlatModule.

One sliced layer
----------------
Say that only rows 0 to 63 of a linear layer's weight are to train.

*Splitting.* selectors.py resolves ``select("weight")[:64]`` to a ``Piece``, which holds positions in the flat vector
(layout.py). Within its weight, the piece is a ``Region``, here a block of rows (_layers/regions.py). The weight is
frozen, and the rows get a small Parameter of their own, the *leaf*, which is what the optimizer sees.
To *reconcile* the two is to copy each one's changes into the other (copies.py). After ``net.split``, a leaf whose
entries are adjacent, as these rows are, is a view of the vector and needs none of that (leaves.py).

*Catching the call.* The layer still calls ``F.linear(x, self.weight, self.bias)``.

- ``net.split``: the flat model reconciles before each call, and makes a ``SliceHandler`` for the weight. The call runs
  under an ``HandlerMode``, which sees ``F.linear`` and finds that handler (_layers/intercept.py).
- ``fp.split``: an ordinary model has no such call, so the weight's class becomes ``SlicedParameter``. Its
  ``__torch_function__`` sees ``F.linear``, reconciles, and makes the ``SliceHandler`` (split_parameter.py).

*Forward.* From here on the two are the same (gradients.py). The weight already holds the leaf's values, so a custom
Function runs the ordinary layer on it. The leaf is an extra input of that Function, which puts it into the graph.

*Backward.* The Function gives the input and the bias their usual gradients. The leaf gets ``grad[:, :64].T @ x``
(_layers/operations.py). The gradient of the whole weight is not computed.

*Under torch.func or the compiler*, nothing can be written into the weight. After ``fp.split``, the layer runs on the
frozen weight, and plain operations add the effect of the leaf's difference from it. After ``net.split``, a
``torch.func`` transform gets the whole vector as a function of the leaves.

*Any other use*, such as ``self.weight.norm()``, gets the weight as a differentiable function of the leaf. That is
exact too, but autograd then computes the whole gradient, from which the 64 rows are read. So do complex weights, and
the selections for which an operation has no cheaper way, such as scattered entries of a convolution. A use that
``__torch_function__`` does not see goes through the weight's own ``grad_fn`` (sliced.py).
"""
