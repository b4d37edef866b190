"""Another weight, or another rule, in the backward pass."""
