"""The model families, each in a module or a package of its own, and the registry that chooses among them."""
