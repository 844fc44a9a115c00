"""The parts that model families are assembled from."""
