"""Qwen3.8-Flash-Next, whose `model_type` is qwen4_exp. Much of it, and its whole vision tower, is Qwen3.5's."""
