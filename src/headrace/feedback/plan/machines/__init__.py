"""`headrace plan --machines`: how to place a model on the machines that someone owns."""
