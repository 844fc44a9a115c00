"""A front end's copy of the shape of one worker's prefix tree. It may lag, which costs time and never a token."""

from bisect import bisect_left
from collections import Counter

from headrace.cache.prefixes import Change
from headrace.cache.tree import digest_of, page_key
from headrace.core.state import PAGE_TOKENS
from headrace.core.tokens import Tokens


class Trail:
    """A prompt's way down any tree. Its last token is left out: whoever draws from that computes it."""

    def __init__(self, keys: Tokens, salt: bytes) -> None:
        self.keys, self.tokens = keys, len(keys) - 1
        self.digests = [digest_of(salt, 0)]  # of the root, and then of each whole page
        for start in range(0, self.tokens - PAGE_TOKENS + 1, PAGE_TOKENS):
            self.digests.append(digest_of(page_key(keys, start, self.tokens), self.digests[-1]))

    def shared_with(self, other: "Trail") -> int:
        """Tokens, in whole pages."""
        pages = range(1, min(len(self.digests), len(other.digests)))
        return PAGE_TOKENS * bisect_left(pages, True, key=lambda page: self.digests[page] != other.digests[page])


class Directory:
    def __init__(self, needs_checkpoints: bool) -> None:
        """A model without recurrent state can be restored from its pages alone."""
        self._needs_checkpoints = needs_checkpoints
        self._pages: set[int] = set()
        self._checkpoints: set[int] = set()
        self._lengths: dict[int, Counter[int]] = {}  # of a node's children that have a checkpoint

    def apply(self, change: Change) -> None:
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

    def paged(self, trail: Trail) -> int:
        """The tokens whose pages would not have to be sent there."""
        pages = range(1, len(trail.digests))
        return PAGE_TOKENS * bisect_left(pages, True, key=lambda page: trail.digests[page] not in self._pages)

    def restorable(self, trail: Trail) -> int:
        paged = self.paged(trail)
        for start in range(paged, -1, -PAGE_TOKENS):
            parent = trail.digests[start // PAGE_TOKENS]
            for end in sorted((start + length for length in self._lengths.get(parent, ())), reverse=True):
                if end <= trail.tokens and digest_of(page_key(trail.keys, start, end), parent) in self._checkpoints:
                    return end
            if not self._needs_checkpoints:
                return paged
        return 0
