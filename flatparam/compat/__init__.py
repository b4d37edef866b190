"""A stand-in for both forms of ``ReparamModule``, so that existing code can switch in one line."""

from .reparam_module import ReparamModule

__all__ = ["ReparamModule"]
