"""Ratios measured side by side. Run ``python -m benchmarks``, optionally with the names of some of its modules."""
