"""Recomputing the steps of a loop in its backward pass."""
