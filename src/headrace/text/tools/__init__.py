"""Tool calls: the ways that models write them, reading them as they are written, and forcing them."""
