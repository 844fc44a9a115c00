"""The layers that model families are assembled from. Activations are float32, with one row for each token of a step."""
