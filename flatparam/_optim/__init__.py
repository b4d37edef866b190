"""Update rules: pure, differentiable optimizers, and the rules that wrap others. ``base.py`` has their protocol."""
