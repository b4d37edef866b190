"""Running a module with given weights, now and again in the backward pass."""
