"""Differentiable inner loops."""
