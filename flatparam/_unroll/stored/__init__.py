"""``StoredRun``: a run of ``unroll`` that outlives its process.

The run is cut into *stretches* of ``every`` steps, and each is one call of ``unroll``. A ``Start`` is all that a
stretch begins from: the vector, the rule's state and the random generators. Each is written to a file (``folder.py``).

The gradient is taken a stretch at a time, from the last to the first. Each runs again from its ``Start``, and must end
at the next one. Its backward pass turns the *cotangents*, which are the outer loss's gradients for the vector and the
state at its end, into those at its start. They are written to a file too, with the inputs' gradients so far.
"""
