"""The disk tier. A snapshot is a file for each page and one for the checkpoint; docs/caching.md has the format."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from headrace.cache.files import CacheFiles, FileName
from headrace.cache.radix_tree import TreeNode, page_key
from headrace.core.plan import BlockStorage
from headrace.core.state import PAGE_TOKENS, StateLayout
from headrace.core.tokens import TOKEN_BYTES, TokenView


class DiskCache:
    """A page's key hashes the model's identity, the salt and every token up to its end, so snapshots share pages."""

    def __init__(
        self,
        files: CacheFiles,
        identity: bytes,
        layout: StateLayout,
        contents: BlockStorage,
        legacy_identity: bytes | None = None,
    ) -> None:
        """Snapshots under `legacy_identity` are only read. All layouts of ranks shared that identity, so each of
        those files must say in its header that this layout computed it."""
        self._legacy_identity = legacy_identity
        self.files, self._identity, self._layout, self._contents = files, identity, layout, contents
        self._open_bytes = 0

    def store(self, node: TreeNode) -> bool:
        """Writes what the disk lacks of the snapshot that ends at this node."""
        root, *nodes = node.path()
        names = _names(self._identity, root.key, (node.key for node in nodes))
        parts: list[tuple[FileName, Sequence[int]]] = [
            (name, [node.page]) for name, node in zip(names, nodes, strict=True)
        ]
        if node.snapshot:
            parts.append((_state_of(names[-1]), node.snapshot))
        if self._bytes_of(names) + self._open_bytes > self.files.limit:
            return False
        self._touch(names)  # so that making room for the rest cannot remove them
        if not (lacking := [part for part in parts if part[0] not in self.files]):
            return True
        for name, blocks in lacking:
            if not self.files.write(
                name, self._layout.serialized_bytes(name.kind), self._contents.read(name.kind, blocks)
            ):
                return False
        self._touch(names)
        return True

    def deepest(self, salt: bytes, tokens: TokenView, limit: int) -> int:
        """The length of the longest snapshot of at most `limit` of these tokens."""
        return self._deepest_snapshot(salt, tokens, limit)[0]

    def _deepest_snapshot(self, salt: bytes, tokens: TokenView, limit: int) -> tuple[int, bytes]:
        """Its length, and the identity that it is filed under."""
        length = self._deepest_under(_key(self._identity, salt), tokens, limit, self.files.__contains__)
        if self._legacy_identity:
            root = _key(self._legacy_identity, salt)
            legacy_length = self._deepest_under(root, tokens, limit, self.files.is_from_these_ranks)
            if legacy_length > length:
                return legacy_length, self._legacy_identity
        return length, self._identity

    def _deepest_under(self, parent: str, tokens: TokenView, limit: int, is_usable: Callable[[FileName], bool]) -> int:
        best = 0
        for start in range(0, limit, PAGE_TOKENS):
            key = page_key(tokens, start, limit)
            for length in self.files.lengths_under(parent):
                name = _name(parent, key[: length * TOKEN_BYTES])
                if is_usable(name) and (not self._layout.snapshot_blocks or is_usable(_state_of(name))):
                    best = max(best, start + name.tokens)
            whole = _name(parent, key)
            if not is_usable(whole):
                break
            parent = whole.key
        return best

    @contextlib.contextmanager
    def open(self, salt: bytes, tokens: TokenView, length: int) -> Iterator["StoredPrefix"]:
        """While it is open, nothing is stored that would push it out."""
        _, identity = self._deepest_snapshot(salt, tokens, length)
        names = _names(identity, salt, (page_key(tokens, start, length) for start in range(0, length, PAGE_TOKENS)))
        self._touch(names)
        self._open_bytes = self._bytes_of(names)
        try:
            yield StoredPrefix(self.files, names, self._layout, self._contents)
        finally:
            self._open_bytes = 0

    def _bytes_of(self, names: list[FileName]) -> int:
        page, state = (CacheFiles.size_of(self._layout.serialized_bytes(kind)) for kind in self._layout.stored)
        return len(names) * page + state * bool(self._layout.snapshot_blocks)

    def _touch(self, names: list[FileName]) -> None:
        """From the end backwards, so that a file is always dropped before those that it needs."""
        for name in (_state_of(names[-1]), *reversed(names)):
            self.files.touch(name)


@dataclass(frozen=True)
class StoredPrefix:
    """A stored snapshot. A read returns False if a file was at fault."""

    files: CacheFiles
    names: list[FileName]
    layout: StateLayout
    contents: BlockStorage

    def read_page(self, index: int, blocks: Sequence[int]) -> bool:
        return self._read(self.names[index], blocks)

    def read_checkpoint(self, blocks: Sequence[int]) -> bool:
        return not blocks or self._read(_state_of(self.names[-1]), blocks)

    def _read(self, name: FileName, blocks: Sequence[int]) -> bool:
        if data := self.files.read(name, self.layout.serialized_bytes(name.kind)):
            self.contents.write(name.kind, blocks, data)
        return bool(data)


def _names(identity: bytes, salt: bytes, keys: Iterable[bytes]) -> list[FileName]:
    names = []
    parent = _key(identity, salt)
    for key in keys:
        names.append(_name(parent, key))
        parent = names[-1].key
    return names


def _key(parent: bytes, data: bytes) -> str:
    return hashlib.blake2b(parent + data, digest_size=16).hexdigest()


def _name(parent: str, tokens: bytes) -> FileName:
    return FileName(parent, len(tokens) // TOKEN_BYTES, _key(bytes.fromhex(parent), tokens), "page")


def _state_of(name: FileName) -> FileName:
    return name._replace(kind="state")
