"""Ranks as processes: their places, what joins them, and their supervision."""
