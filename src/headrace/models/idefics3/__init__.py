"""Idefics3, such as SmolVLM: a Llama language model with a SigLIP vision tower."""
