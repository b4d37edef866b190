"""Other ways to compute torch's layers. The package has two parts.

A *handler* computes the linear, convolution and embedding calls that use one weight, for a slice or a backward rule.
The weight's class catches such a call (``ruled.py`` for a rule). ``layer_calls.py`` reads its arguments, and has its
gradients, for the whole weight or for a region of it.

``higher_order()`` replaces the kernels whose higher derivatives are missing, wrong or slow. ``higher_order.py`` catches
their calls, and ``replacing.py`` makes a replacement act as the original does. The other files have the replacements.
"""
