"""Finished work that is kept for later prompts, and given up when running requests need its blocks."""

from collections.abc import Callable, Iterator
from itertools import islice
from operator import itemgetter
from typing import Literal, NamedTuple

from headrace.cache import policy
from headrace.cache.allocator import Allocator
from headrace.cache.disk import DiskTier
from headrace.cache.tree import Node
from headrace.core.state import StateLayout

# Eviction weighs only this many of the least recently used checkpoints, so its cost does not grow with the cache.
CANDIDATES = 32


class Change(NamedTuple):
    """What a node now holds, for those who keep a copy of the tree's shape."""

    parent: int  # this and the next: digests
    digest: int
    tokens: int
    holds: Literal["nothing", "page", "checkpoint"]

    @staticmethod
    def of(node: Node, is_gone: bool = False) -> "Change":
        assert node.parent
        tokens, digests = node.end - node.parent.end, (node.parent.digest, node.digest)
        return Change(*digests, tokens, "nothing" if is_gone else "page" if node.checkpoint is None else "checkpoint")


class Prefixes:
    """A page stays for as long as a running sequence uses it, or a checkpoint at or below it stays."""

    def __init__(self, layout: StateLayout, allocator: Allocator, disk: DiskTier | None) -> None:
        self._layout, self._allocator, self._disk = layout, allocator, disk
        self._roots: dict[bytes, Node] = {}
        self._checkpoints: dict[Node, None] = {}  # least recently used first
        self._unstored: dict[Node, None] = {}  # those that the disk should get and has not
        self.idle_blocks = 0  # that only this holds
        self.now = 0  # in requests admitted
        self.journal: list[Change] | None = None  # whoever sets it also empties it

    def contents(self) -> Iterator[Change]:
        """The journal that would make the tree as it stands."""
        nodes = [child for root in self._roots.values() for child in root.children.values()]
        for node in nodes:
            nodes += node.children.values()
            yield Change.of(node)

    def root(self, salt: bytes) -> Node:
        return self._roots.get(salt) or Node(None, salt, 0)

    def pin(self, node: Node) -> None:
        """Keeps this page and all before it. The time taken grows only with the pages that were idle."""
        node.users += 1
        while node.users == 1 and node.parent:
            self.idle_blocks -= 1
            node = node.parent
            node.users += 1
        if node.parent is None:
            self._roots[node.key] = node

    def unpin(self, tip: Node) -> None:
        node = tip
        node.users -= 1
        while node.users == 0 and node.parent:
            self.idle_blocks += 1
            node = node.parent
            node.users -= 1
        self._prune(tip)

    def move_pin(self, parent: Node, child: Node) -> Node:
        self.pin(child)
        self.unpin(parent)
        return child

    def add_page(self, parent: Node, key: bytes, page: int) -> Node:
        """The caller pins it or gives it a checkpoint before anything else happens."""
        self.idle_blocks += 1
        self._note(node := parent.add_child(key, page))
        return node

    def add_checkpoint(self, node: Node, blocks: tuple[int, ...], chance: float) -> None:
        """If the node has one already, the blocks are freed."""
        if node.checkpoint is None:
            node.checkpoint, node.chance, node.hits = blocks, chance, 0
            self.idle_blocks += len(blocks)
            self._note(node)
        else:
            self._allocator.give(blocks)
        self.touch(node, chance)

    def touch(self, node: Node, chance: float = 0.0) -> None:
        node.chance, node.used_at = max(node.chance, chance), self.now
        self._checkpoints.pop(node, None)
        self._checkpoints[node] = None
        if self._disk and node.chance > policy.ASIDE and not node.on_disk:
            self._unstored[node] = None

    def make_room(self, blocks: int, spares: Callable[[Node, float], bool] = lambda node, worth: False) -> bool:
        """Evicts until this many blocks are free, but no checkpoint that `spares` is true of, given its worth."""
        if blocks > self._allocator.free + self.idle_blocks:
            return False
        while blocks > self._allocator.free:
            oldest = (
                (node, policy.worth(node, self.now, self._layout)) for node in islice(self._checkpoints, CANDIDATES)
            )
            victim, _ = min((entry for entry in oldest if not spares(*entry)), key=itemgetter(1), default=(None, 0))
            if victim is None:
                return False
            self._store(victim)
            self._drop(victim)
        return True

    def store_one(self) -> bool:
        """Writes a checkpoint to the disk tier ahead of its eviction. False if none is left, or can be, now."""
        if not self._unstored or (self._disk and self._disk.files.is_resting):
            return False
        self._store(next(iter(self._unstored)))
        return True

    def _store(self, node: Node) -> None:
        self._unstored.pop(node, None)
        if self._disk and node.chance > policy.ASIDE:
            node.on_disk = self._disk.store(node)

    def _drop(self, node: Node) -> None:
        assert node.checkpoint is not None
        del self._checkpoints[node]
        self._allocator.give(node.checkpoint)
        self.idle_blocks -= len(node.checkpoint)
        node.checkpoint = None
        self._note(node)
        self._prune(node)

    def _prune(self, node: Node) -> None:
        while not node.users and not node.children and node.checkpoint is None:
            if node.parent is None:
                del self._roots[node.key]
                return
            del node.parent.children[node.key]
            self._allocator.give([node.page])
            self.idle_blocks -= 1
            self._note(node, is_gone=True)
            node = node.parent

    def _note(self, node: Node, is_gone: bool = False) -> None:
        if self.journal is not None:
            self.journal.append(Change.of(node, is_gone))
