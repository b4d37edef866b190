"""Change a model's backward pass: substitute weights, custom gradient rules and feedback alignment."""
