"""Intercepting linear, convolution and embedding calls, and layers in twice-differentiable form."""
