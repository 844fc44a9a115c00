"""Where snapshots of recurrent state are saved, and how much each is worth keeping.

A recurrent state cannot be rewound, so a hybrid model's cache hit needs a snapshot at that very position.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence

from headrace.cache.radix_tree import TreeNode
from headrace.core.state import PAGE_TOKENS, StateLayout

# Each kind of snapshot has a rough probability that a later prompt starts from it. Only their rough ratios matter.
TAIL = 1.0  # Shortly before a prompt's end. The next turn usually rewrites the last tokens, so it misses the very end.
FORK = 0.6  # Where two prompts were seen to diverge.
END = 0.5  # Where a sequence stopped: at the end of its output, or as far as a cancelled prefill got.
OPENING = 0.3  # At the end of the first long message, which is usually the system prompt.
ASIDE = 0.1  # In the middle of a prompt, or at a position that its conversation has since passed.
ABANDONED = 0.0  # At the end of tokens that their conversation's next turn has replaced.

TAIL_DISTANCES = (8, 32)  # TAIL snapshots are saved this many tokens before a prompt's end.
MIN_INTERVAL = 512  # The last ASIDE snapshot of a prompt is saved about this many tokens before its end.
LEAST_GAIN = 32  # A shared prefix that saves fewer tokens than this is worth neither a snapshot nor a wait.
LOOK_BACK_PAGES = 64  # The search for a snapshot's predecessor stops after this many pages.

# The past counts for half as much after about this many requests, both in the cache's hit rate and in the value of a
# snapshot that is not waiting for a conversation's next turn.
HALF_LIFE = 16
# While a smaller share of prompt tokens hits, no request waits in order to spare a cached conversation.
USEFUL_HIT_RATE = 0.1


def snapshot_positions(
    length: int, boundaries: Sequence[int], restored: int, shared: int, layout: StateLayout
) -> dict[int, float]:
    """Returns the positions at which a prompt of `length` tokens should save snapshots, with their probabilities.

    Its messages end at `boundaries`. Its first `restored` tokens come from the cache, and its first `shared` tokens
    are also those of an earlier sequence.
    """
    if not layout.snapshot_blocks:
        return {}  # Without recurrent state, pages can be reused up to any position.

    wanted: dict[int, float] = {}
    # The intervals double away from the end. So a long prompt has few snapshots, and an edit recomputes about as many
    # tokens before it as after it.
    distance = MIN_INTERVAL
    while length - distance > restored + MIN_INTERVAL // 2:
        position = length - distance
        boundary = _last_boundary_up_to(boundaries, position)
        if boundary > position - distance // 4:
            wanted[boundary] = ASIDE
        else:
            wanted[position // PAGE_TOKENS * PAGE_TOKENS] = ASIDE
        distance *= 2

    first_long_message = bisect_right(boundaries, 2 * PAGE_TOKENS)
    if first_long_message < len(boundaries):
        wanted[boundaries[first_long_message]] = OPENING
    if shared >= restored + LEAST_GAIN:
        wanted[shared] = FORK

    near, far = (length - distance for distance in TAIL_DISTANCES)
    last_boundary = _last_boundary_up_to(boundaries, length - 1)
    wanted[far] = TAIL
    wanted[last_boundary if last_boundary > far else near] = TAIL
    return {position: probability for position, probability in wanted.items() if position >= max(restored, 1)}


def saving(position: int, positions: Mapping[int, float]) -> float:
    """Returns how many tokens a snapshot at `position` is expected to save, given the prompt's other `positions`."""
    probability = positions[position]
    fallbacks = (other for other in positions if other < position and positions[other] >= probability)
    return probability * (position - max(fallbacks, default=0))


def note_hit(node: TreeNode) -> None:
    """Updates the probabilities of a snapshot that a request starts from, and of those just before it.

    After one hit, it has usually served its conversation's next turn and will not be needed again. A second hit shows
    that prompts diverge there.
    """
    node.num_hits += 1
    for passed in (node, *node.earlier_snapshots(max_pages=2)):
        if passed.reuse_probability in (TAIL, END):
            passed.reuse_probability = ASIDE
    if node.num_hits > 1:
        node.reuse_probability = FORK


def resumes_long_conversation(node: TreeNode) -> bool:
    """Whether a conversation's next turn would recompute many tokens without this snapshot."""
    return node.reuse_probability == TAIL and _num_saved_tokens(node) >= MIN_INTERVAL


def tokens_saved_per_block(node: TreeNode, layout: StateLayout) -> float:
    """Returns how many tokens a snapshot is expected to save, for each block that evicting it would free."""
    if not layout.snapshot_blocks:
        # Eviction then frees one page at a time, and every page that may still be used saves the same.
        return 0.0 if node.reuse_probability == ABANDONED else END * PAGE_TOKENS

    num_saved = _num_saved_tokens(node)
    is_idle_leaf = not node.children and not node.ref_count
    if is_idle_leaf and node.parent and len(node.parent.children) == 1:
        # This estimates the pages that stay cached only for this snapshot's sake.
        num_pages = max(1, num_saved // PAGE_TOKENS)
    elif node.is_partial:
        num_pages = 1
    else:
        num_pages = 0
    return node.reuse_probability * num_saved / (layout.snapshot_blocks + num_pages)


def _num_saved_tokens(node: TreeNode) -> int:
    """Returns the number of tokens since the last snapshot that is at least as likely to be kept as this one."""
    for earlier in node.earlier_snapshots(LOOK_BACK_PAGES):
        if earlier.reuse_probability >= node.reuse_probability:
            return node.end - earlier.end
    return node.end


def _last_boundary_up_to(boundaries: Sequence[int], position: int) -> int:
    """Returns the last boundary at or before `position`, or -1 if there is none."""
    index = bisect_right(boundaries, position)
    return boundaries[index - 1] if index else -1
