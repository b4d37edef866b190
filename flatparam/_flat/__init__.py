"""FlatModule: taking a module's parameters into one vector, keeping the two in sync, and running the module."""
