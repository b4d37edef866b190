"""Naming entries of weights, and training them as leaves. It works on plain tensors and knows no FlatModule."""
