"""Ranks as processes: how they are arranged in groups, how they exchange tensors, and how they are monitored."""
