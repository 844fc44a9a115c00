"""Loading weights: from safetensors files or packed copies to matrices in the kernels' layout."""
