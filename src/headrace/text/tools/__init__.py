"""Tool calls: the ways that models write them, and reading them as they are written. text/grammar.py forces them."""
