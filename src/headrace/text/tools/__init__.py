"""Tool calls: the formats in which models write them, and streaming parsers. text/grammar.py forces a required call."""
