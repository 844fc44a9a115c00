"""The judge decides whether a candidate change is correct, and whether it is faster than the best state so far."""
