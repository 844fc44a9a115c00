"""Runs an MoE layer's routed experts on the CPU, for a model whose other weights are on a GPU."""

from headrace.ops.native.library import THREAD_SCRATCH_BYTES

# A long step sends a layer's experts to the device in pieces of at most this size, and in at least this many.
MAX_UPLOAD_BYTES = 128 << 20
MIN_UPLOAD_PIECES = 8
FLOAT32_BYTES = 4
ROW_OVERHEAD_BYTES = 256  # This covers a row's padding, scales and routing.


def experts_per_upload(num_routed: int, routed_bytes: int) -> int:
    return max(1, min(MAX_UPLOAD_BYTES * num_routed // routed_bytes, num_routed // MIN_UPLOAD_PIECES))


def upload_scratch_bytes(num_routed: int, routed_bytes: int, hidden_size: int, num_tokens: int) -> int:
    """Returns the device's memory for a piece, as it arrives and in the device's layout, and for its rows."""
    piece_bytes = experts_per_upload(num_routed, routed_bytes) * (routed_bytes // num_routed)
    return 2 * piece_bytes + num_tokens * (3 * FLOAT32_BYTES * hidden_size + ROW_OVERHEAD_BYTES)


def host_scratch_bytes(
    num_tokens: int, hidden_size: int, intermediate_size: int, experts_per_token: int, threads: int
) -> int:
    """Returns the host's memory for a step's activations. The kernel's workspace counts twice, as it may be growing."""
    token_bytes = 4 * FLOAT32_BYTES * hidden_size + ROW_OVERHEAD_BYTES
    token_bytes += experts_per_token * (3 * FLOAT32_BYTES * intermediate_size + ROW_OVERHEAD_BYTES)
    return num_tokens * token_bytes + threads * THREAD_SCRATCH_BYTES
