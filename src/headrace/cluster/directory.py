"""A front end's copy of the shape of one worker's prefix tree. It may lag, which costs time and never a token."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container

from headrace.cache.prefixes import Change
from headrace.cache.tree import digest_of, page_key
from headrace.core.state import PAGE_TOKENS
from headrace.core.tokens import TokenView


class Trail:
    """A prompt's way down any tree. Its last token is left out: whoever draws from that computes it."""

    def __init__(self, keys: TokenView, salt: bytes, start: "Trail | None" = None) -> None:
        """`start` is the trail of a prefix of these keys, whose pages need not be hashed again."""
        self.keys = keys
        self.tokens = len(keys) - 1
        # The digest of the root, and then of each whole page.
        self.digests: list[int] = start.digests[:] if start else [digest_of(salt, 0)]
        for page in range(len(self.digests) - 1, self.tokens // PAGE_TOKENS):
            self.digests.append(digest_of(page_key(keys, page * PAGE_TOKENS, self.tokens), self.digests[-1]))

    def tokens_among(self, digests: Container[int]) -> int:
        """The tokens of its first whole pages, as far as those are among `digests`."""
        pages = range(1, len(self.digests))
        return PAGE_TOKENS * bisect_left(pages, True, key=lambda page: self.digests[page] not in digests)


class Underway:
    """The pages of the prompts that a worker is computing. Legs with the same trail cost no more than one."""

    def __init__(self) -> None:
        self._trail_of_leg: dict[str, Trail] = {}
        self._legs_of_trail = Counter[Trail]()
        self.pages = Counter[int]()

    def add(self, leg: str, trail: Trail) -> None:
        self._trail_of_leg[leg] = trail
        self._legs_of_trail[trail] += 1
        if self._legs_of_trail[trail] == 1:
            self.pages.update(trail.digests)

    def discard(self, leg: str) -> None:
        if not (trail := self._trail_of_leg.pop(leg, None)):
            return
        self._legs_of_trail[trail] -= 1
        if self._legs_of_trail[trail]:
            return
        del self._legs_of_trail[trail]
        for digest in trail.digests:
            if (others := self.pages.pop(digest) - 1) > 0:
                self.pages[digest] = others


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
        return trail.tokens_among(self._pages)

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
