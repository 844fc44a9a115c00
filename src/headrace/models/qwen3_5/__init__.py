"""Qwen3.5, dense and with experts: Gated DeltaNet, gated attention and M-RoPE."""
