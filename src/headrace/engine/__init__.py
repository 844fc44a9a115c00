"""The loop that turns requests into steps, and results into updates."""
