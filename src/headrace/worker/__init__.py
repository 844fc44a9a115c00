"""Runs a step's plan on a model."""
