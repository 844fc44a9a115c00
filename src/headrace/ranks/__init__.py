"""How a forward pass is divided among ranks. This code wraps the ops, so the model's layers need not know of it."""
