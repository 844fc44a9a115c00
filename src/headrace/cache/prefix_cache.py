"""The prefix cache: pages and snapshots that are kept for later prompts, and evicted when requests need the blocks."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from typing import Literal, NamedTuple

from headrace.cache import policy
from headrace.cache.block_allocator import BlockAllocator
from headrace.cache.radix_tree import PrefixMatch, TreeNode, prompt_block_hashes
from headrace.cache.reuse_distance import ReuseDistances
from headrace.core.state import PAGE_TOKENS, StateLayout
from headrace.core.tokens import TokenView

# Eviction compares only this many snapshots from each end of the LRU list, so its cost does not grow with the cache.
# The oldest include those of conversations that have ended. The newest are those that will be needed last, if
# conversations take turns.
NUM_OLDEST_CANDIDATES = 32
NUM_NEWEST_CANDIDATES = 16

# A conversation is about to return if its next turn is expected within this many requests.
SOON_REQUESTS = 20


class KVCacheEvent(NamedTuple):
    """A change to one node of the radix tree. A router applies these to its own index of a worker's prefixes."""

    parent_block_hash: int
    block_hash: int
    num_tokens: int
    holds: Literal["nothing", "page", "snapshot"]  # A node with a snapshot also has its page.

    @staticmethod
    def of(node: TreeNode, is_removed: bool = False) -> "KVCacheEvent":
        assert node.parent
        holds: Literal["nothing", "page", "snapshot"]
        if is_removed:
            holds = "nothing"
        elif node.snapshot is None:
            holds = "page"
        else:
            holds = "snapshot"
        return KVCacheEvent(node.parent.block_hash, node.block_hash, node.end - node.parent.end, holds)


class PrefixCache:
    """Owns the radix trees and evicts from them.

    A page stays cached while a running sequence uses it, or while its node or a descendant has a snapshot. So eviction
    chooses among snapshots, and frees the pages that no other snapshot needs.
    """

    def __init__(self, layout: StateLayout, allocator: BlockAllocator) -> None:
        self._layout = layout
        self._allocator = allocator
        self._roots: dict[bytes, TreeNode] = {}  # There is one tree for each cache salt.
        # The nodes that have a snapshot, by their `lru_key`, least recently used first.
        self._lru: OrderedDict[int, TreeNode] = OrderedDict()
        self._lru_keys = count()
        self._reuse_distances = ReuseDistances()
        self.idle_blocks = 0  # The number of cached blocks that no running sequence uses, and so can be evicted.
        self.now = 0  # The number of requests admitted so far, which is the cache's only clock.
        # Changes are recorded only once a reader has set this to a list. That reader also empties it.
        self.events: list[KVCacheEvent] | None = None

    def contents(self) -> Iterator[KVCacheEvent]:
        """Yields events that would build the present trees from nothing, parents before their children."""
        nodes = [child for root in self._roots.values() for child in root.children.values()]
        for node in nodes:
            nodes += node.children.values()
            yield KVCacheEvent.of(node)

    def root(self, salt: bytes) -> TreeNode:
        """Returns the root of a cache salt's tree. A new root is kept only once it has been pinned."""
        return self._roots.get(salt) or TreeNode(parent=None, key=salt, end=0)

    def pin(self, node: TreeNode) -> None:
        """Protects this page and all before it from eviction. It visits only the pages that were not pinned yet."""
        node.ref_count += 1
        while node.ref_count == 1 and node.parent:
            self.idle_blocks -= 1
            node = node.parent
            node.ref_count += 1
        if node.parent is None:
            self._roots[node.key] = node

    def unpin(self, last_node: TreeNode) -> None:
        """Undoes one `pin`, and frees the pages that neither a sequence nor a snapshot needs any more."""
        node = last_node
        node.ref_count -= 1
        while node.ref_count == 0 and node.parent:
            self.idle_blocks += 1
            node = node.parent
            node.ref_count -= 1
        self._prune(last_node)

    def move_pin(self, parent: TreeNode, child: TreeNode) -> TreeNode:
        """Pins `child` in place of `parent`, and returns it."""
        self.pin(child)
        self.unpin(parent)
        return child

    def add_page(self, parent: TreeNode, key: bytes, page: int) -> TreeNode:
        """Adds a node for a page. The caller must pin it or give it a snapshot before anything is evicted."""
        node = parent.add_child(key, page)
        self.idle_blocks += 1
        self._record_event(node)
        return node

    def add_snapshot(self, node: TreeNode, blocks: tuple[int, ...], reuse_probability: float) -> None:
        """Makes `blocks` the node's snapshot, or frees them if it has one already."""
        if node.snapshot is None:
            self._set_snapshot(node, blocks, reuse_probability)
        else:
            self._allocator.free(blocks)
        self.touch(node, reuse_probability)

    def touch(self, node: TreeNode, reuse_probability: float = 0.0) -> None:
        """Marks a node's snapshot as the most recently used, and raises its probability to at least the one given."""
        node.reuse_probability = max(node.reuse_probability, reuse_probability)
        node.used_at = self.now
        if node.lru_key is not None:
            del self._lru[node.lru_key]
        node.lru_key = next(self._lru_keys)
        self._lru[node.lru_key] = node

    def record_hit(self, node: TreeNode, num_tokens: int) -> None:
        """Tells the eviction policy that a request of `num_tokens` tokens is about to start from this snapshot."""
        # A prompt that hardly passes a TAIL snapshot needs it again for its own next turn.
        is_near_end = num_tokens - node.end <= max(policy.TAIL_DISTANCES)
        stays_tail = is_near_end and node.reuse_probability == policy.TAIL
        policy.note_hit(node)
        self.touch(node, policy.TAIL if stays_tail else 0.0)

    def record_request(self, tokens: TokenView, match: PrefixMatch) -> None:
        """Tells the eviction policy of a request that has just been admitted, whether it hit or missed."""
        # The next turn usually rewrites the last few tokens, so the pages that hold them cannot identify it.
        num_stable_pages = max(0, len(tokens) - max(policy.TAIL_DISTANCES)) // PAGE_TOKENS
        block_hashes = prompt_block_hashes(tokens, match, num_stable_pages)
        is_next_turn = self._reuse_distances.record(block_hashes, match.num_shared_tokens // PAGE_TOKENS, self.now)
        if is_next_turn and not self._layout.snapshot_blocks:
            self._abandon_previous_turn(match)

    def is_needed_soon(self, node: TreeNode) -> bool:
        """Whether a long conversation that is about to return depends on this node's snapshot."""
        return self._hit_density(node) >= 1 / SOON_REQUESTS and policy.resumes_long_conversation(node)

    def evict(self, blocks: int, spares: Callable[[TreeNode, float], bool] = lambda node, value: False) -> bool:
        """Evicts until this many blocks are free, and returns whether that succeeded.

        It keeps each snapshot for which `spares(node, value)` is true. The value is in expected tokens saved for each
        block, scaled so that it can be compared with that of a snapshot which is saved now.
        """
        if blocks > self._allocator.num_free + self.idle_blocks:
            return False
        while blocks > self._allocator.num_free:
            victim = self._choose_victim(spares)
            if victim is None:
                return False
            self._evict_snapshot(victim, num_needed=blocks - self._allocator.num_free)
        return True

    def _choose_victim(self, spares: Callable[[TreeNode, float], bool]) -> TreeNode | None:
        """Returns the candidate that is expected to save the fewest tokens for each block, given its age."""
        oldest = islice(self._lru.values(), NUM_OLDEST_CANDIDATES)
        num_others = max(0, len(self._lru) - NUM_OLDEST_CANDIDATES)
        newest = islice(reversed(self._lru.values()), min(NUM_NEWEST_CANDIDATES, num_others))
        values: dict[TreeNode, float] = {}
        for node in chain(oldest, newest):
            value = policy.tokens_saved_per_block(node, self._layout) * self._age_factor(node)
            if not spares(node, value):
                values[node] = value
        return min(values, key=values.__getitem__, default=None)

    def _age_factor(self, node: TreeNode) -> float:
        """Returns how much a snapshot is worth at its age, relative to the same snapshot when it was new."""
        factor = self._hit_density(node) / self._reuse_distances.hit_density(age=0)
        if self._layout.snapshot_blocks and node.reuse_probability not in (policy.TAIL, policy.END):
            # It waits for an edit or a fork, which may come many turns later, so it fades only slowly with age.
            return max(factor, 1 / (1 + (self.now - node.used_at) / policy.HALF_LIFE))
        return factor

    def _hit_density(self, node: TreeNode) -> float:
        return self._reuse_distances.hit_density(age=self.now - node.used_at)

    def _abandon_previous_turn(self, match: PrefixMatch) -> None:
        """Makes the cached tokens that a conversation's new turn has replaced the first to be evicted.

        Otherwise they would keep the conversation's pages cached, and pass for a conversation that is about to return.
        """
        node = match.node
        while len(node.children) == 1:
            (node,) = node.children.values()
        # A branch that is longer than the shared prefix is more likely to be another conversation.
        is_short_branch = node.end <= 2 * match.num_tokens
        if is_short_branch and not node.children and node.snapshot is not None:
            node.reuse_probability = policy.ABANDONED
            self.touch(node)  # This puts it among the candidates for eviction.

    def _set_snapshot(self, node: TreeNode, blocks: tuple[int, ...], reuse_probability: float) -> None:
        node.snapshot = blocks
        node.reuse_probability = reuse_probability
        node.num_hits = 0
        self.idle_blocks += len(blocks)
        self._record_event(node)

    def _evict_snapshot(self, node: TreeNode, num_needed: int) -> None:
        """Frees a snapshot and the pages that only it needs.

        Without recurrent state, any shorter prefix is still of use, so only the last `num_needed` pages are freed.
        """
        assert node.snapshot is not None and node.lru_key is not None
        can_shorten = not self._layout.snapshot_blocks and node.reuse_probability != policy.ABANDONED
        new_end = _end_after_freeing(node, num_needed) if can_shorten else None
        if new_end:
            # The shorter prefix takes over the longer one's age and its place in the LRU list.
            self._set_snapshot(new_end, (), policy.ASIDE)
            new_end.used_at = node.used_at
            new_end.lru_key = node.lru_key
            self._lru[node.lru_key] = new_end
        else:
            del self._lru[node.lru_key]

        self._allocator.free(node.snapshot)
        self.idle_blocks -= len(node.snapshot)
        node.snapshot = None
        node.lru_key = None
        self._record_event(node)
        self._prune(node)

    def _prune(self, node: TreeNode) -> None:
        """Removes this node and then each of its ancestors, for as long as nothing needs them."""
        while not node.ref_count and not node.children and node.snapshot is None:
            if node.parent is None:
                del self._roots[node.key]
                return
            del node.parent.children[node.key]
            self._allocator.free([node.page])
            self.idle_blocks -= 1
            self._record_event(node, is_removed=True)
            node = node.parent

    def _record_event(self, node: TreeNode, is_removed: bool = False) -> None:
        if self.events is not None:
            self.events.append(KVCacheEvent.of(node, is_removed))


def _end_after_freeing(leaf: TreeNode, num_pages: int) -> TreeNode | None:
    """Returns the ancestor `num_pages` above `leaf`, if only the leaf needs it and the pages between them."""
    if leaf.children or leaf.ref_count:
        return None
    node = leaf
    for _ in range(num_pages):
        assert node.parent
        node = node.parent
        if node.parent is None or node.ref_count or node.snapshot is not None or len(node.children) > 1:
            return None
    return node
