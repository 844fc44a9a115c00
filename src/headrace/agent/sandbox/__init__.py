"""Where candidates are built and run."""
