"""Other ways to compute torch's layers. The package has two parts.

Interception lets a handler compute the linear, convolution and embedding calls that use a chosen weight. intercept.py
catches a call, parsers.py reads its arguments, and operations.py has its gradients, for the whole weight or for some
entries of it (regions.py).

``higher_order()`` replaces the kernels whose higher derivatives are missing, wrong or slow. unfused.py catches their
calls, and the replacements are in norms.py, fused_norm.py, weight_norm.py, recurrent.py, convolutions.py,
attention.py and vocabulary_loss.py. The last two share blockwise.py.
"""
