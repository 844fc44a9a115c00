"""Measurements of speed, quality and memory. docs/performance.md has the methods and the current figures."""
