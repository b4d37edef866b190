"""Every use of a private torch name. ``patches.py`` makes, lists and checks every change to torch itself.

``tests/torch_internals`` reproduces each quirk on plain torch. When one of those tests fails, torch has
changed and the workaround that it names can go.
"""
