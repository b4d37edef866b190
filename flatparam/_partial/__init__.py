"""Train part of a model: ``split`` and ``merge``, deltas, and ``MaskedOptimizer``."""
