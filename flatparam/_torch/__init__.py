"""Every workaround for a torch quirk, and every use of a private torch name.

``tests/torch_internals`` reproduces each quirk on plain torch. When one of those tests fails, torch has
changed and the workaround that it names can go.
"""
