"""Backward rules: substitute weights, custom gradients, and feedback alignment.

A *backward rule* changes every call of a model until it is removed. ``weights.py`` and ``direct.py`` have the public
functions that make one, and return a ``Handle`` (``handle.py``). The layers keep the rule (``attachments.py``), and
their ``forward`` runs with it (``forward_override.py``). A rule for a weight (``weight_rules.py``) gives it other
values or a handler (``handlers.py``). ``straight_through.py`` stands alone.
"""
