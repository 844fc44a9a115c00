"""Idefics3, such as SmolVLM: Llama behind a SigLIP tower."""
