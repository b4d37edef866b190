"""An optimizer for part of the vector."""
