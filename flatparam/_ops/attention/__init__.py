"""``scaled_dot_product_attention`` with a second derivative, which torch's fused kernels lack.

Short sequences run on the math backend, which keeps every score. Long ones keep none, and each derivative computes
them again, a block at a time (``function.py``). Three kinds of code can do that:

| Code | Serves |
|---|---|
| torch's fused kernels | The output and the first derivative, where they are known to be right |
| ``triton_kernels.py`` | All else on a CUDA device, once ``triton_checked.py`` has compared it with ``blocks.py`` |
| ``blocks.py``, in plain operations | All else |

The mathematics
---------------
Let ``s = scale q kᵀ + mask``, ``p = softmax(s)`` and ``o = p v``, and let ``g`` be the gradient of ``o``. With
``d = rowsum(g o)`` and ``ds = p (g vᵀ - d)``, the first derivatives are ``scale ds k``, ``scale dsᵀ q`` and ``pᵀ g``.

The gradients that come back for those three act as tangents ``q'``, ``k'`` and ``v'``, and the second derivative is the
gradient of ``sum(g o')``::

    s' = scale (q' kᵀ + q k'ᵀ)      a = rowsum(p s')      p' = p (s' - a)
    o' = p' v + p v'                b = rowsum(g o')      gs = ds (s' - a) + p (g v'ᵀ - b)

    for g: o'      for q: scale (gs k + ds k')      for k: scale (gsᵀ q + dsᵀ q')      for v: p'ᵀ g

A product of two matrices of scores, such as ``p s'``, is entry by entry. The others are matrix products.

The blocks, and the softmax that is rescaled as they come, are those of Dao et al. (2022), "FlashAttention".
"""
