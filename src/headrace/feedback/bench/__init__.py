"""`headrace bench`: benchmarks a server under load or single ops, and compares two variants with error bars."""
