"""Where checkpoints are taken, and which are kept. A hit needs one at that very position."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence

from headrace.cache.radix_tree import TreeNode
from headrace.core.state import PAGE_TOKENS, StateLayout

# Rough chances that a later prompt will need each kind. Only their order of size matters.
TAIL = 1.0  # shortly before a prompt's end: next turns rewrite its tail, so the very end rarely hits
FORK = 0.6  # where prompts were seen to part
END = 0.5  # where a sequence stopped: its reply's end, or how far a cancelled prefill got
OPENING = 0.3  # the end of the first long message, which is usually the system prompt
ASIDE = 0.1  # on the way through a prompt, or already passed by its conversation

TAIL_DISTANCES = (8, 32)
LEAST_INTERVAL = 512
LEAST_GAIN = 32  # tokens: a fork that saves fewer is worth neither a checkpoint nor a wait
HALF_LIFE = 16  # requests
LOOK_BACK_PAGES = 64
USEFUL_HIT_RATE = 0.1  # of recent prompts' tokens; below it, no request waits for the cache's sake


def snapshot_positions(
    length: int, boundaries: Sequence[int], restored: int, shared: int, layout: StateLayout
) -> dict[int, float]:
    """Positions for a prompt's checkpoints, with their chances. `boundaries` are where its messages end."""
    wanted: dict[int, float] = {}
    # Intervals double away from the end, so a long prompt has few, and an edit costs about as much as what follows it.
    distance = LEAST_INTERVAL
    while (position := length - distance) > restored + LEAST_INTERVAL // 2:
        boundary = _last_up_to(boundaries, position)
        wanted[boundary if boundary > position - distance // 4 else position // PAGE_TOKENS * PAGE_TOKENS] = ASIDE
        distance *= 2
    if layout.snapshot_blocks:  # otherwise pages can be restored to any position, and marks only pace eviction
        if opening := boundaries[bisect_right(boundaries, 2 * PAGE_TOKENS) :][:1]:
            wanted[opening[0]] = OPENING
        if shared >= restored + LEAST_GAIN:
            wanted[shared] = FORK
        near, far = (length - distance for distance in TAIL_DISTANCES)
        last_boundary = _last_up_to(boundaries, length - 1)
        wanted |= dict.fromkeys([far, last_boundary if last_boundary > far else near], TAIL)
    return {position: chance for position, chance in wanted.items() if position >= max(restored, 1)}


def saving(position: int, marks: Mapping[int, float]) -> float:
    """The tokens that one of a prompt's checkpoints is expected to save, beside its others."""
    chance = marks[position]
    return chance * (
        position - max((other for other in marks if other < position and marks[other] >= chance), default=0)
    )


def note_hit(node: TreeNode) -> None:
    """A checkpoint that is hit once has usually served its conversation's next turn, and is done. Twice is a fork."""
    node.hits += 1
    for passed in (node, *node.earlier_snapshots(2)):
        if passed.reuse_probability in (TAIL, END):
            passed.reuse_probability = ASIDE
    if node.hits > 1:
        node.reuse_probability = FORK


def is_live(node: TreeNode, now: int) -> bool:
    """Whether a long conversation's next turn, which is due any moment, depends on this checkpoint."""
    return node.reuse_probability == TAIL and now - node.used_at <= HALF_LIFE // 2 and _saved(node) >= LEAST_INTERVAL


def worth(node: TreeNode, now: int, layout: StateLayout) -> float:
    """The recomputation that a checkpoint is expected to save, for each block that evicting it would free."""
    saved = _saved(node)
    pages = 1 if node.is_partial else 0
    if node.parent and not node.children and not node.ref_count and len(node.parent.children) == 1:
        pages = max(1, saved // PAGE_TOKENS)  # the pages that only it keeps alive, roughly
    return (
        node.reuse_probability
        * saved
        / (layout.snapshot_blocks + pages + 1e-9)
        / (1 + (now - node.used_at) / HALF_LIFE)
    )


def _saved(node: TreeNode) -> int:
    """The tokens since the last checkpoint that is at least as likely to be kept."""
    return node.end - next(
        (n.end for n in node.earlier_snapshots(LOOK_BACK_PAGES) if n.reuse_probability >= node.reuse_probability), 0
    )


def _last_up_to(boundaries: Sequence[int], position: int) -> int:
    index = bisect_right(boundaries, position)
    return boundaries[index - 1] if index else -1
