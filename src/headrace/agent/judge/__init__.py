"""Whether a candidate is right, and better than the best so far."""
