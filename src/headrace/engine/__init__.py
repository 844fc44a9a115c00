"""The engine, which turns requests into steps, and their results into outputs."""
