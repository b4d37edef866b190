"""Differentiable inner loops.

``unroll.py`` turns the user's arguments into a ``Step`` (``step.py``), and ``loop.py`` takes that step again and again.
``gradient.py`` takes one batch's gradient, and ``loss_checks.py`` refuses what the loss has done on the way.
``graphed/``, ``sharded.py``, ``masked.py`` and ``progress.py`` each wrap a step, as does the package ``_recompute``.
``stored/`` keeps a run in a folder, and ``implicit.py`` differentiates a minimiser without any loop.
"""
