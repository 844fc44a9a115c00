"""A front end's copy of the shape of one worker's prefix tree. It may lag, which costs time and never a token."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container

from headrace.cache.prefix_cache import KVCacheEvent
from headrace.cache.radix_tree import hash_block, page_key
from headrace.core.state import PAGE_TOKENS
from headrace.core.tokens import TokenView


class BlockHashes:
    """A prompt's way down any tree. Its last token is left out: whoever draws from that computes it."""

    def __init__(self, keys: TokenView, salt: bytes, start: "BlockHashes | None" = None) -> None:
        """`start` is the trail of a prefix of these keys, whose pages need not be hashed again."""
        self.keys = keys
        self.num_tokens = len(keys) - 1
        # The digest of the root, and then of each whole page.
        self.hashes: list[int] = start.hashes[:] if start else [hash_block(salt, 0)]
        for page in range(len(self.hashes) - 1, self.num_tokens // PAGE_TOKENS):
            self.hashes.append(hash_block(page_key(keys, page * PAGE_TOKENS, self.num_tokens), self.hashes[-1]))

    def num_matching_tokens(self, digests: Container[int]) -> int:
        """The tokens of its first whole pages, as far as those are among `digests`."""
        pages = range(1, len(self.hashes))
        return PAGE_TOKENS * bisect_left(pages, True, key=lambda page: self.hashes[page] not in digests)


class InflightPrefixes:
    """The pages of the prompts that a worker is computing. Legs with the same trail cost no more than one."""

    def __init__(self) -> None:
        self._trail_of_leg: dict[str, BlockHashes] = {}
        self._legs_of_trail = Counter[BlockHashes]()
        self.pages = Counter[int]()

    def add(self, stage: str, trail: BlockHashes) -> None:
        self._trail_of_leg[stage] = trail
        self._legs_of_trail[trail] += 1
        if self._legs_of_trail[trail] == 1:
            self.pages.update(trail.hashes)

    def discard(self, stage: str) -> None:
        if not (trail := self._trail_of_leg.pop(stage, None)):
            return
        self._legs_of_trail[trail] -= 1
        if self._legs_of_trail[trail]:
            return
        del self._legs_of_trail[trail]
        for digest in trail.hashes:
            if (others := self.pages.pop(digest) - 1) > 0:
                self.pages[digest] = others


class PrefixIndex:
    def __init__(self, needs_snapshots: bool) -> None:
        """A model without recurrent state can be restored from its pages alone."""
        self._needs_checkpoints = needs_snapshots
        self._pages: set[int] = set()
        self._checkpoints: set[int] = set()
        self._lengths: dict[int, Counter[int]] = {}  # of a node's children that have a checkpoint

    def apply(self, change: KVCacheEvent) -> None:
        parent, digest, tokens, holds = change
        (self._pages.discard if holds == "nothing" else self._pages.add)(digest)
        if holds == "checkpoint" and digest not in self._checkpoints:
            self._checkpoints.add(digest)
            self._lengths.setdefault(parent, Counter())[tokens] += 1
        elif holds != "checkpoint" and digest in self._checkpoints:
            self._checkpoints.remove(digest)
            self._lengths[parent] -= Counter([tokens])
            if not self._lengths[parent]:
                del self._lengths[parent]

    def num_paged_tokens(self, trail: BlockHashes) -> int:
        """The tokens whose pages would not have to be sent there."""
        return trail.num_matching_tokens(self._pages)

    def num_restorable_tokens(self, trail: BlockHashes) -> int:
        paged = self.num_paged_tokens(trail)
        for start in range(paged, -1, -PAGE_TOKENS):
            parent = trail.hashes[start // PAGE_TOKENS]
            for end in sorted((start + length for length in self._lengths.get(parent, ())), reverse=True):
                if (
                    end <= trail.num_tokens
                    and hash_block(page_key(trail.keys, start, end), parent) in self._checkpoints
                ):
                    return end
            if not self._needs_checkpoints:
                return paged
        return 0
