"""Puts a model, an engine and a tokenizer together."""
