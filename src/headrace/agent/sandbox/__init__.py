"""Builds and runs candidate changes, which are unreviewed code, in isolation from the user's files and network."""
