"""The disk cache. A stored prefix is a file for each page and one for the snapshot; docs/formats.md has the format."""

import hashlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from headrace.cache.files import CacheFiles, FileName
from headrace.cache.radix_tree import page_key
from headrace.core.state import PAGE_TOKENS, StateLayout
from headrace.core.tokens import TOKEN_BYTES, TokenView


class StoredPrefix(NamedTuple):
    num_tokens: int
    pages: list[FileName]

    @property
    def snapshot(self) -> FileName:
        return self.pages[-1]._replace(kind="state")


class DiskCache:
    """A page's hash covers the model's identity, the salt and every token up to its end, so prefixes share pages.

    `match` may be called on any thread. The other methods do I/O, and must all be called on one thread.
    """

    def __init__(
        self, files: CacheFiles, identity: bytes, layout: StateLayout, legacy_identity: bytes | None = None
    ) -> None:
        """Files under `legacy_identity` are only read. Every layout of ranks wrote under that identity, so such a file
        is used only if its header says that this layout computed it."""
        self.files = files
        self.layout = layout
        self._identity = identity
        self._legacy_identity = legacy_identity

    def match(self, salt: bytes, tokens: TokenView, limit: int) -> StoredPrefix:
        """The longest stored prefix of at most `limit` of these tokens. It has no tokens if there is none."""
        longest = self._match_under(_hash(self._identity, salt), tokens, limit, self.files.__contains__)
        if self._legacy_identity:
            root = _hash(self._legacy_identity, salt)
            legacy = self._match_under(root, tokens, limit, self.files.is_from_these_ranks)
            if legacy.num_tokens > longest.num_tokens:
                return legacy
        return longest

    def name(self, salt: bytes, page_keys: Iterable[bytes]) -> StoredPrefix:
        """The names that a prefix is stored under, given the tokens of each of its pages."""
        pages = []
        parent = _hash(self._identity, salt)
        for key in page_keys:
            pages.append(_page_name(parent, key))
            parent = pages[-1].key
        return StoredPrefix(sum(page.tokens for page in pages), pages)

    def can_hold(self, prefix: StoredPrefix) -> bool:
        size = len(prefix.pages) * CacheFiles.size_on_disk(self.layout.serialized_bytes("page"))
        if self.layout.snapshot_blocks:
            size += CacheFiles.size_on_disk(self.layout.serialized_bytes("state"))
        return size <= self.files.limit

    def touch(self, prefix: StoredPrefix) -> None:
        """Marks its files as used, last first, so that a file is always evicted before the ones that it depends on."""
        for name in (prefix.snapshot, *reversed(prefix.pages)):
            self.files.touch(name)

    def read(self, name: FileName) -> memoryview | None:
        return self.files.read(name, self.layout.serialized_bytes(name.kind))

    def _match_under(
        self, parent: str, tokens: TokenView, limit: int, is_usable: Callable[[FileName], bool]
    ) -> StoredPrefix:
        full_pages: list[FileName] = []
        best: tuple[int, FileName] | None = None  # The number of full pages before the best last page, and that page.
        for start in range(0, limit, PAGE_TOKENS):
            key = page_key(tokens, start, limit)
            whole = _page_name(parent, key)
            for length in sorted(self.files.lengths_under(parent)):
                name = whole if length >= whole.tokens else _page_name(parent, key[: length * TOKEN_BYTES])
                if is_usable(name) and (not self.layout.snapshot_blocks or is_usable(name._replace(kind="state"))):
                    best = len(full_pages), name
            if not is_usable(whole):
                break
            full_pages.append(whole)
            parent = whole.key
        if best is None:
            return StoredPrefix(0, [])
        count, last = best
        return StoredPrefix(count * PAGE_TOKENS + last.tokens, [*full_pages[:count], last])


def _hash(parent: bytes, data: bytes) -> str:
    return hashlib.blake2b(parent + data, digest_size=16).hexdigest()


def _page_name(parent: str, tokens: bytes) -> FileName:
    return FileName(parent, len(tokens) // TOKEN_BYTES, _hash(bytes.fromhex(parent), tokens), "page")
