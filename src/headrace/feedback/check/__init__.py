"""`headrace check`, which tests that a model, its kernels and the engine compute the right results."""
