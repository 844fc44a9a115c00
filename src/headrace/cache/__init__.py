"""Who owns which blocks of the state pool."""
