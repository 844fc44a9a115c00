"""What decides the next change. Each works through `Lab`, and none can accept its own."""
