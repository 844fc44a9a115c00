"""Speculative decoding: proposing draft tokens, so that one step can verify several."""
