"""The prefix tree. A node owns one page, and may own the checkpoint at its end."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest

from headrace.core.state import PAGE_TOKENS
from headrace.core.tokens import TOKEN_BYTES, TokenView, common_length

NO_PAGE = -1


@dataclass(eq=False, slots=True)
class TreeNode:
    """A node of fewer than PAGE_TOKENS tokens is a leaf, with its own copy of its page. A root is one salt's."""

    parent: "TreeNode | None"
    key: bytes  # its tokens; a root's salt
    end: int  # the position after its last token
    page: int = NO_PAGE
    children: dict[bytes, "TreeNode"] = field(default_factory=dict)
    ref_count: int = 0  # The running sequences whose shared pages end here, plus the children that have users.

    snapshot: tuple[int, ...] | None = None  # empty for a model that has only pages
    reuse_probability: float = 0.0  # that a later prompt will need this checkpoint
    used_at: int = 0
    hits: int = 0
    on_disk: bool = False
    block_hash: int = field(init=False)

    def __post_init__(self) -> None:
        self.block_hash = hash_block(self.key, self.parent.block_hash if self.parent else 0)

    @property
    def is_partial(self) -> bool:
        return self.end % PAGE_TOKENS != 0

    def add_child(self, key: bytes, page: int) -> "TreeNode":
        child = self.children[key] = TreeNode(self, key, self.end + len(key) // TOKEN_BYTES, page)
        return child

    def path(self) -> list["TreeNode"]:
        """From the root to this node."""
        nodes = [self]
        while nodes[-1].parent:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    def snapshots_along(self, key: bytes) -> list["TreeNode"]:
        """The children with a checkpoint whose tokens begin `key`, deepest first."""
        if len(self.children) <= PAGE_TOKENS:
            found = [child for child in self.children.values() if key.startswith(child.key)]
        else:
            found = [
                child
                for size in range(TOKEN_BYTES, len(key) + 1, TOKEN_BYTES)
                if (child := self.children.get(key[:size]))
            ]
        return sorted((child for child in found if child.snapshot is not None), key=lambda child: -child.end)

    def earlier_snapshots(self, most_pages: int) -> Iterator["TreeNode"]:
        """Those that a prompt which reaches this node also reaches, deepest first, within so many pages."""
        node = self
        while node.parent and self.end - node.end < most_pages * PAGE_TOKENS:
            if node.snapshot is not None or len(node.parent.children) > 1:  # most pages are plain links of a chain
                yield from (other for other in node.parent.snapshots_along(node.key) if other is not self)
            node = node.parent

    def closest_child(self, key: bytes) -> "tuple[TreeNode, int]":
        """The child that shares most tokens with `key`, and how many; this node if none shares any."""
        # In sorted order, the longest common prefix is with a neighbour.
        below = max((other for other in self.children if other <= key), default=b"")
        above = min((other for other in self.children if other > key), default=b"")
        count, best = max((common_length(key, other), other) for other in (below, above))
        return self.children[best] if count else self, count


def hash_block(key: bytes, parent: int) -> int:
    """Names a node to routers. A collision can misdirect a request, and never makes a hit: those compare tokens."""
    return xxh3_64_intdigest(key, parent)


def page_key(tokens: TokenView, start: int, limit: int) -> bytes:
    """The tokens of the page that begins at `start`, up to `limit`."""
    return tokens[start : min(start + PAGE_TOKENS, limit)].tobytes()


@dataclass(frozen=True)
class PrefixMatch:
    node: TreeNode  # whose page holds the last restored token; the root if there is none
    num_tokens: int  # how many tokens can be restored
    num_shared_tokens: int  # how many some earlier sequence also had


def match_prefix(root: TreeNode, tokens: TokenView, limit: int, needs_snapshot: bool) -> PrefixMatch:
    """The deepest state for the first `limit` tokens or fewer."""
    node = root
    while (child := node.children.get(page_key(tokens, node.end, limit))) and not child.is_partial:
        node = child
    closest, count = node.closest_child(page_key(tokens, node.end, limit))
    shared = node.end + count
    if not needs_snapshot:
        return PrefixMatch(closest, shared, shared)
    above: TreeNode | None = node
    while above:
        if found := above.snapshots_along(page_key(tokens, above.end, limit)):
            return PrefixMatch(found[0], found[0].end, shared)
        above = above.parent
    return PrefixMatch(root, 0, shared)
