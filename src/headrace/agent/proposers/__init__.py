"""What decides the next change. Each works through `OptimizationRun`, and none can accept its own."""
