"""Lets requests that arrive together compute their common prefix once.

A waiting sequence that shares a prefix with a running prefill stays in the queue. The running one saves a snapshot
where the two part, and the waiting one is then admitted with a prefix-cache hit.
"""

from headrace.cache import policy
from headrace.core.tokens import common_prefix_length
from headrace.scheduler.sequence import AwaitedPrefix, RequestStatus, Sequence


def wait_for_shared_prefix(
    sequence: Sequence, num_cached_tokens: int, running: list[Sequence], waiting: list[Sequence]
) -> bool:
    """Makes the sequence wait if a running prefill is about to compute more of its prefix than the cache has now."""
    awaited = _longest_coming_prefix(sequence, num_cached_tokens, running)
    sequence.awaited_prefix = awaited
    if awaited is None:
        return False
    positions = awaited.producer.snapshot_positions
    positions[awaited.num_tokens] = max(policy.FORK, positions.get(awaited.num_tokens, 0))
    # The other choices for the same prompt wait too, without cache lookups of their own.
    for sibling in filter(sequence.shares_prompt_with, waiting):
        has_same_role = sibling.request.kv_transfer_params == sequence.request.kv_transfer_params
        if has_same_role and sibling.max_cached_tokens >= awaited.num_tokens:
            sibling.awaited_prefix = awaited
    return True


def is_waiting_for_prefix(sequence: Sequence) -> bool:
    """False once the producer has computed the prefix, or has ended or been preempted."""
    if sequence.awaited_prefix is None:
        return False
    producer, num_tokens = sequence.awaited_prefix
    return (
        producer.status is RequestStatus.RUNNING
        and producer.num_computed_tokens < num_tokens
        and num_tokens in producer.snapshot_positions
    )


def _longest_coming_prefix(sequence: Sequence, num_cached_tokens: int, running: list[Sequence]) -> AwaitedPrefix | None:
    # A wait must gain at least these tokens. Comparing them first rules out most sequences cheaply.
    first_gain = slice(num_cached_tokens, num_cached_tokens + policy.LEAST_GAIN)
    best = None
    for other in running:
        if other.status is not RequestStatus.RUNNING or other.is_decoding or other.num_target_tokens < first_gain.stop:
            continue
        if (
            other.request.cache_salt != sequence.request.cache_salt
            or other.keys[first_gain] != sequence.keys[first_gain]
        ):
            continue
        length = min(_common_length(sequence, other), sequence.max_cached_tokens, other.num_target_tokens)
        will_be_saved = length > other.num_scheduled_tokens or length in other.snapshot_reservations
        is_useful = will_be_saved and length >= first_gain.stop
        if is_useful and (best is None or length > best.num_tokens):
            best = AwaitedPrefix(other, length)
    return best


def _common_length(first: Sequence, second: Sequence) -> int:
    if first.shares_prompt_with(second) and len(first.tokens) == len(first.request.prompt):
        return len(first.tokens)
    return common_prefix_length(first.keys, second.keys)
