"""Differentiable inner loops.

``loop.py`` has ``unroll``. Each of its steps is one or more microsteps (``microstep.py``), one for each batch, and each
of those takes a gradient (``gradient.py``). ``recompute`` bounds a loop's memory, ``compiled`` compiles its step,
``distributed`` shares it among ranks, and ``stored`` keeps it in a folder. ``implicit.py`` differentiates a minimiser
without any loop.
"""
