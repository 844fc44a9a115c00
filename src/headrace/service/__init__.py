"""Puts a model, an engine and a tokenizer together as a service that takes requests."""
