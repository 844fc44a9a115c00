"""How to place a model on this machine, or on those that `headrace plan --machines` is told of."""
