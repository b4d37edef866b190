"""One inner loop on several ranks, for ``unroll(group=...)``.

The loop runs on this rank's ``Shard`` of the vector and of the state. Each microstep all-gathers the vector for the
loss, and reduce-scatters the mean gradient. Those two collectives are each other's backward, so the rest of the loop,
recomputation included, need not know of them.
"""
