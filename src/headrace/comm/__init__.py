"""Headrace's processes: how they are started and monitored, and how they exchange messages and tensors."""
