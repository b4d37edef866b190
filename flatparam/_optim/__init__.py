"""Pure, differentiable update rules, and the rules that wrap other rules. ``base.py`` has their protocol."""
