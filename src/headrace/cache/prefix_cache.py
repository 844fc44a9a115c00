"""Finished work that is kept for later prompts, and given up when running requests need its blocks."""

from collections.abc import Callable, Iterator
from itertools import islice
from operator import itemgetter
from typing import Literal, NamedTuple

from headrace.cache import policy
from headrace.cache.block_allocator import BlockAllocator
from headrace.cache.disk import DiskCache
from headrace.cache.radix_tree import TreeNode
from headrace.core.state import StateLayout

# Eviction weighs only this many of the least recently used checkpoints, so its cost does not grow with the cache.
CANDIDATES = 32


class KVCacheEvent(NamedTuple):
    """What a node now holds, for those who keep a copy of the tree's shape."""

    parent: int  # this and the next: digests
    digest: int
    tokens: int
    holds: Literal["nothing", "page", "checkpoint"]

    @staticmethod
    def of(node: TreeNode, is_gone: bool = False) -> "KVCacheEvent":
        assert node.parent
        tokens, digests = node.end - node.parent.end, (node.parent.block_hash, node.block_hash)
        return KVCacheEvent(
            *digests, tokens, "nothing" if is_gone else "page" if node.snapshot is None else "checkpoint"
        )


class PrefixCache:
    """A page stays for as long as a running sequence uses it, or a checkpoint at or below it stays."""

    def __init__(
        self,
        layout: StateLayout,
        allocator: BlockAllocator,
        disk: DiskCache | None = None,
        on_evict: Callable[[TreeNode], None] | None = None,
        on_touch: Callable[[TreeNode], None] | None = None,
    ) -> None:
        """`on_evict` is called just before a node's snapshot is dropped, and `on_touch` after each use of one."""
        self._on_evict = on_evict
        self._on_touch = on_touch
        self._layout, self._allocator, self._disk = layout, allocator, disk
        self._roots: dict[bytes, TreeNode] = {}
        self._checkpoints: dict[TreeNode, None] = {}  # least recently used first
        self._unstored: dict[TreeNode, None] = {}  # those that the disk should get and has not
        self.idle_blocks = 0  # that only this holds
        self.now = 0  # in requests admitted
        self.events: list[KVCacheEvent] | None = None  # whoever sets it also empties it

    def contents(self) -> Iterator[KVCacheEvent]:
        """The journal that would make the tree as it stands."""
        nodes = [child for root in self._roots.values() for child in root.children.values()]
        for node in nodes:
            nodes += node.children.values()
            yield KVCacheEvent.of(node)

    def root(self, salt: bytes) -> TreeNode:
        return self._roots.get(salt) or TreeNode(None, salt, 0)

    def pin(self, node: TreeNode) -> None:
        """Keeps this page and all before it. The time taken grows only with the pages that were idle."""
        node.ref_count += 1
        while node.ref_count == 1 and node.parent:
            self.idle_blocks -= 1
            node = node.parent
            node.ref_count += 1
        if node.parent is None:
            self._roots[node.key] = node

    def unpin(self, tip: TreeNode) -> None:
        node = tip
        node.ref_count -= 1
        while node.ref_count == 0 and node.parent:
            self.idle_blocks += 1
            node = node.parent
            node.ref_count -= 1
        self._prune(tip)

    def move_pin(self, parent: TreeNode, child: TreeNode) -> TreeNode:
        self.pin(child)
        self.unpin(parent)
        return child

    def add_page(self, parent: TreeNode, key: bytes, page: int) -> TreeNode:
        """The caller pins it or gives it a checkpoint before anything else happens."""
        self.idle_blocks += 1
        self._note(node := parent.add_child(key, page))
        return node

    def add_snapshot(self, node: TreeNode, blocks: tuple[int, ...], chance: float) -> None:
        """If the node has one already, the blocks are freed."""
        if node.snapshot is None:
            node.snapshot, node.reuse_probability, node.hits = blocks, chance, 0
            self.idle_blocks += len(blocks)
            self._note(node)
        else:
            self._allocator.free(blocks)
        self.touch(node, chance)

    def touch(self, node: TreeNode, chance: float = 0.0) -> None:
        node.reuse_probability, node.used_at = max(node.reuse_probability, chance), self.now
        self._checkpoints.pop(node, None)
        self._checkpoints[node] = None
        if self._disk and node.reuse_probability > policy.ASIDE and not node.on_disk:
            self._unstored[node] = None
        if self._on_touch:
            self._on_touch(node)

    def evict(self, blocks: int, spares: Callable[[TreeNode, float], bool] = lambda node, worth: False) -> bool:
        """Evicts until this many blocks are free, but no checkpoint that `spares` is true of, given its worth."""
        if blocks > self._allocator.num_free + self.idle_blocks:
            return False
        while blocks > self._allocator.num_free:
            oldest = (
                (node, policy.worth(node, self.now, self._layout)) for node in islice(self._checkpoints, CANDIDATES)
            )
            victim, _ = min((entry for entry in oldest if not spares(*entry)), key=itemgetter(1), default=(None, 0))
            if victim is None:
                return False
            self._store(victim)
            if self._on_evict:
                self._on_evict(victim)
            self._drop(victim)
        return True

    def store_one(self) -> bool:
        """Writes a checkpoint to the disk tier ahead of its eviction. False if none is left, or can be, now."""
        if not self._unstored or (self._disk and self._disk.files.is_resting):
            return False
        self._store(next(iter(self._unstored)))
        return True

    def _store(self, node: TreeNode) -> None:
        self._unstored.pop(node, None)
        if self._disk and node.reuse_probability > policy.ASIDE:
            node.on_disk = self._disk.store(node)

    def _drop(self, node: TreeNode) -> None:
        assert node.snapshot is not None
        del self._checkpoints[node]
        self._allocator.free(node.snapshot)
        self.idle_blocks -= len(node.snapshot)
        node.snapshot = None
        self._note(node)
        self._prune(node)

    def _prune(self, node: TreeNode) -> None:
        while not node.ref_count and not node.children and node.snapshot is None:
            if node.parent is None:
                del self._roots[node.key]
                return
            del node.parent.children[node.key]
            self._allocator.free([node.page])
            self.idle_blocks -= 1
            self._note(node, is_gone=True)
            node = node.parent

    def _note(self, node: TreeNode, is_gone: bool = False) -> None:
        if self.events is not None:
            self.events.append(KVCacheEvent.of(node, is_gone))
