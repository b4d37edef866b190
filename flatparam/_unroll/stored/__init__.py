"""``StoredRun``: a run of ``unroll`` that outlives its process.

The run is cut into *stretches* of ``every`` steps, and each is one call of ``unroll`` (``stretches.py``). A ``Start``
is all that a stretch begins from: the vector, the rule's state, the carry and the random generators. Training writes
each to a file (``forward.py``, ``files.py``).

The gradient is taken a stretch at a time, from the last to the first (``backward.py``). Each runs again from its
``Start``. Its backward pass turns the *cotangents*, which are the outer loss's gradients for the tensors at its end,
into those at its start (``queries.py``). They are written to a file too, with the inputs' gradients so far.

A loss is any Python function, so only running it tells whether the files are its own. They are if the first ``Start``
is the given one, and every stretch ends at the next (``checks.py``). A stored backward pass is this program's if the
stretches that it has gone through also have the same graphs (``graphs.py``).
"""
