"""The uses of torch's private names, except a module's own dicts and methods.

``patches.py`` makes and lists every change to torch itself.

``tests/torch_internals`` reproduces each quirk on plain torch. When one of those tests fails, torch has
changed and the workaround that it names can go.
"""
