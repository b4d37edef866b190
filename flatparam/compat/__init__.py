"""Drop-in replacements for the classes of other projects, so that existing code can switch in one line."""

from .reparam_module import ReparamModule

__all__ = ["ReparamModule"]
