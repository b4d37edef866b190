"""``FlatModule``: a module whose trainable weights are one vector.

- module.py has the public names, and checks.py what ``flatten`` refuses.
- A ``Runner`` turns ``net(x)`` or ``fp.call`` into a ``Call`` (runner.py).
- A ``Vector`` owns the memory. Between calls, the layers hold views of it (vector.py, specs.py).
- ``Layers`` knows where the weights are in the wrapped module, and hides them from ``net.parameters()`` (layers.py).
- ``net.split`` hands the weights back to the module, and splits that as any other (split.py).
"""
