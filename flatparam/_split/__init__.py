"""Training chosen entries of a model: ``split``, ``MaskedOptimizer`` and deltas. A flat model hands over to this too.

Say that only rows 0 to 63 of a linear layer's weight are to train.

1. ``split`` freezes the weight, and gives the rows a small Parameter of their own, the *leaf*, which is what the
   optimizer sees (split.py). A ``Split`` on the model lists all that trains (model_split.py).
2. The weight's class becomes ``SlicedParameter``. When the layer calls ``F.linear(x, self.weight, self.bias)``, that
   class's ``__torch_function__`` gets the call (sliced_weight.py).
3. It first *reconciles* the weight and the leaf: each gets the other's changes (copies.py).
4. A ``SliceHandler`` then runs the ordinary layer inside a custom Function, which has the leaf as an extra input. Its
   backward gives the leaf ``grad[:, :64].T @ x``, and the other rows' gradient is never computed (gradients.py).

Under ``torch.func`` or the compiler, nothing can be written into the weight. The layer then runs on the frozen weight,
and plain operations add the effect of the leaf's difference from it.

Any other use, such as ``self.weight.norm()``, gets the weight as a differentiable function of the leaf. That is exact
too, but autograd computes the whole gradient, from which the 64 rows are read. So do complex weights, and selections
for which a layer has no cheaper way, such as scattered entries of a convolution.
"""
