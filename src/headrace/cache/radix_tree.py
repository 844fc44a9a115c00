"""The radix tree of cached prefixes. Each node owns one page, and may own a snapshot of the state at its end."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest

from headrace.core.state import PAGE_TOKENS
from headrace.core.tokens import TOKEN_BYTES, TokenView, common_length

NO_PAGE = -1


@dataclass(eq=False, slots=True)
class TreeNode:
    """One page of a cached prefix, or the root of all prefixes that have the same cache salt.

    A node of fewer than PAGE_TOKENS tokens is always a leaf, and has its own copy of its page.
    """

    parent: "TreeNode | None"
    key: bytes  # The page's tokens, or a root's cache salt.
    end: int  # The position after the page's last token.
    page: int = NO_PAGE  # The block that holds the page's KV cache.
    children: dict[bytes, "TreeNode"] = field(default_factory=dict)
    # The number of running sequences whose shared pages end here, plus the number of children that are referenced.
    ref_count: int = 0

    # The blocks that hold the recurrent state at `end`. A model without recurrent state has empty snapshots, which
    # only mark the end of a cached prefix. The next four fields describe the snapshot, for the eviction policy.
    snapshot: tuple[int, ...] | None = None
    reuse_probability: float = 0.0  # The estimated probability that a later prompt will start from it.
    used_at: int = 0  # How many requests had been admitted when it was last used.
    lru_key: int | None = None  # Its key in the prefix cache's LRU list.
    num_hits: int = 0

    on_disk: bool = False  # Whether the disk cache has the prefix that ends here.
    block_hash: int = field(init=False)  # A hash of the cache salt and of all tokens up to `end`.

    def __post_init__(self) -> None:
        parent_hash = self.parent.block_hash if self.parent else 0
        self.block_hash = hash_block(self.key, parent_hash)

    @property
    def is_partial(self) -> bool:
        """Whether its page is not full."""
        return self.end % PAGE_TOKENS != 0

    def add_child(self, key: bytes, page: int) -> "TreeNode":
        child = TreeNode(parent=self, key=key, end=self.end + len(key) // TOKEN_BYTES, page=page)
        self.children[key] = child
        return child

    def path(self) -> list["TreeNode"]:
        """Returns the nodes from the root to this one, both included."""
        nodes = [self]
        while nodes[-1].parent:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    def snapshots_along(self, key: bytes) -> list["TreeNode"]:
        """Returns the children that have a snapshot and whose tokens are a prefix of `key`, longest first."""
        if len(self.children) <= PAGE_TOKENS:
            found = [child for child in self.children.values() if key.startswith(child.key)]
        else:
            # With this many children, it is quicker to look up each prefix of the key.
            prefixes = (key[:size] for size in range(TOKEN_BYTES, len(key) + 1, TOKEN_BYTES))
            found = [self.children[prefix] for prefix in prefixes if prefix in self.children]
        return sorted((child for child in found if child.snapshot is not None), key=lambda child: -child.end)

    def earlier_snapshots(self, max_pages: int) -> Iterator["TreeNode"]:
        """Yields the nodes with a snapshot of a shorter prefix of this node's tokens, longest first.

        It looks back over at most `max_pages` pages.
        """
        node = self
        while node.parent and self.end - node.end < max_pages * PAGE_TOKENS:
            # Most pages have neither a snapshot nor a sibling, and need no search.
            if node.snapshot is not None or len(node.parent.children) > 1:
                yield from (other for other in node.parent.snapshots_along(node.key) if other is not self)
            node = node.parent

    def closest_child(self, key: bytes) -> "tuple[TreeNode, int]":
        """Returns the child that shares the most leading tokens with `key`, and their number.

        If no child shares any, it returns this node and zero.
        """
        # In sorted order, a key has its longest common prefix with one of its two neighbours.
        below = max((other for other in self.children if other <= key), default=b"")
        above = min((other for other in self.children if other > key), default=b"")
        num_shared, closest_key = max((common_length(key, other), other) for other in (below, above))
        if not num_shared:
            return self, 0
        return self.children[closest_key], num_shared


def hash_block(key: bytes, parent: int) -> int:
    """Returns the block hash of a page, from its tokens and the previous page's block hash.

    Block hashes guide routing and eviction only. A collision cannot cause a false hit, since lookups compare tokens.
    """
    return xxh3_64_intdigest(key, parent)


def page_key(tokens: TokenView, start: int, limit: int) -> bytes:
    """Returns the tokens of the page that begins at `start`, without any from position `limit` on."""
    return tokens[start : min(start + PAGE_TOKENS, limit)].tobytes()


@dataclass(frozen=True)
class PrefixMatch:
    """The result of looking up a prompt in the radix tree."""

    node: TreeNode  # The node whose page holds the last reusable token, or the root if no token is reusable.
    num_tokens: int  # How many leading tokens need not be computed again.
    # How many leading tokens are in the tree. It exceeds `num_tokens` if no snapshot was saved where they end.
    num_shared_tokens: int


def match_prefix(root: TreeNode, tokens: TokenView, limit: int, needs_snapshot: bool) -> PrefixMatch:
    """Finds the longest reusable prefix of `tokens` that has at most `limit` tokens.

    Pages can be reused up to any position. With `needs_snapshot`, the prefix must also end at a snapshot.
    """
    node = root
    while True:
        child = node.children.get(page_key(tokens, node.end, limit))
        if child is None or child.is_partial:
            break
        node = child
    closest, num_shared_in_page = node.closest_child(page_key(tokens, node.end, limit))
    num_shared = node.end + num_shared_in_page
    if not needs_snapshot:
        return PrefixMatch(closest, num_tokens=num_shared, num_shared_tokens=num_shared)

    ancestor: TreeNode | None = node
    while ancestor:
        found = ancestor.snapshots_along(page_key(tokens, ancestor.end, limit))
        if found:
            return PrefixMatch(found[0], num_tokens=found[0].end, num_shared_tokens=num_shared)
        ancestor = ancestor.parent
    return PrefixMatch(root, num_tokens=0, num_shared_tokens=num_shared)


def prompt_block_hashes(tokens: TokenView, match: PrefixMatch, num_pages: int) -> list[int]:
    """Returns the block hashes of the first `num_pages` pages of `tokens`. Only those past the match are computed."""
    path = match.node.path()
    num_matched_pages = min(num_pages, match.num_tokens // PAGE_TOKENS)
    hashes = [node.block_hash for node in path[: 1 + num_matched_pages]]
    for page in range(num_matched_pages, num_pages):
        hashes.append(hash_block(page_key(tokens, page * PAGE_TOKENS, len(tokens)), hashes[-1]))
    return hashes[1:]  # The first is the root's.
