"""Which entries of which tensors: by name (selectors.py), in a vector (layout.py) and in a weight (regions.py)."""
