"""How a pass is divided among ranks. It all sits between the layers and their ops, so layers know nothing of it."""
