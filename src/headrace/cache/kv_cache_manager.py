"""Allocates the block pool's blocks to sequences, starting each from its longest hit in the prefix cache."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from headrace.cache import policy
from headrace.cache.block_allocator import BlockAllocator
from headrace.cache.prefix_cache import KVCacheEvent, PrefixCache
from headrace.cache.radix_tree import PrefixMatch, TreeNode, match_prefix, page_key
from headrace.core.plan import BlockStorage
from headrace.core.state import PAGE_TOKENS, StateLayout
from headrace.core.tokens import TokenView


@dataclass
class BlockTable:
    """One sequence's blocks: its state slot, and its pages in order.

    The pages up to `last_node` belong to the radix tree and are never written again. The rest are the sequence's own.
    """

    last_node: TreeNode
    slot: tuple[int, ...]
    pages: tuple[int, ...]

    @property
    def own_pages(self) -> tuple[int, ...]:
        return self.pages[self.last_node.end // PAGE_TOKENS :]


class KVCacheManager:
    def __init__(
        self,
        layout: StateLayout,
        num_blocks: int,
        storage: BlockStorage,
        enable_prefix_caching: bool = True,
        saves_to_disk: bool = False,
    ) -> None:
        """With `saves_to_disk`, a connector must work through `unsaved_snapshots`, or they are never evicted."""
        self.layout = layout
        self.num_blocks = num_blocks
        self.storage = storage
        self.enable_prefix_caching = enable_prefix_caching
        self._allocator = BlockAllocator(num_blocks)
        self.prefix_cache = PrefixCache(layout, self._allocator)
        # The snapshots that are due to be written to the disk cache, oldest first. None is evicted until it has been.
        self.unsaved_snapshots: dict[TreeNode, None] = {}
        self.num_releases = 0  # How often blocks have become free or evictable.
        self._saves_to_disk = saves_to_disk
        self._hit_rate = 0.0  # The share of recent prompts' tokens that came from the prefix cache.

    @property
    def num_used_blocks(self) -> int:
        """The blocks that running sequences hold. All others are free or can be evicted."""
        return self.num_blocks - self.num_available_blocks

    @property
    def num_available_blocks(self) -> int:
        return self._allocator.num_free + self.prefix_cache.idle_blocks

    @property
    def num_touched_blocks(self) -> int:
        """The blocks that have ever been used, and so take real memory."""
        return self._allocator.touched

    def take_events(self) -> list[KVCacheEvent]:
        """The changes to the radix tree since the last call. None are recorded before the first call."""
        events = self.prefix_cache.events or []
        self.prefix_cache.events = []
        return events

    def reset_prefix_cache(self) -> None:
        """Evicts everything. No block table may be in use."""
        self.unsaved_snapshots.clear()
        self.prefix_cache.evict(self.num_blocks)
        assert self._allocator.num_free == self.num_blocks
        self.num_releases += 1

    def match_prefix(self, tokens: TokenView, limit: int, salt: bytes) -> PrefixMatch:
        """The longest cached prefix of at most `limit` tokens, like vLLM's `get_computed_blocks`.

        The match is valid until the cache changes, which even a failed `allocate_slots` may do.
        """
        needs_snapshot = self.layout.snapshot_blocks > 0
        return match_prefix(self.prefix_cache.root(salt), tokens, limit, needs_snapshot)

    def match_pages(self, tokens: TokenView, limit: int, salt: bytes) -> PrefixMatch:
        """The full pages that are cached already, for a sequence that gets the rest of its state from a connector."""
        node = match_prefix(self.prefix_cache.root(salt), tokens, limit, needs_snapshot=False).node
        while node.parent and (node.is_partial or node.key != page_key(tokens, node.parent.end, limit)):
            node = node.parent
        return PrefixMatch(node, node.end, node.end)

    def would_fit(self, match: PrefixMatch, num_tokens: int, num_spare: int) -> bool:
        """Whether a sequence of this length, and `num_spare` more blocks, would fit if all else were evicted."""
        last_node = _last_full_page(match)
        self.prefix_cache.pin(last_node)
        fits = self._num_new_blocks(last_node, num_tokens) + num_spare <= self.num_available_blocks
        self.prefix_cache.unpin(last_node)
        return fits

    def allocate_slots(
        self, match: PrefixMatch, num_tokens: int, num_spare: int, num_prefills: int | None
    ) -> BlockTable | None:
        """Blocks for a sequence of this length, filled with the matched prefix. None unless `num_spare` more fit too.

        A sequence that is willing to wait passes `num_prefills`, the running prefills that have yet to take their
        snapshots. It then also gets None if it, or they, would have to evict an active conversation.
        """
        source = match.node
        last_node = _last_full_page(match)
        num_new = self._num_new_blocks(last_node, num_tokens)
        self.prefix_cache.pin(last_node)
        fits = num_new + num_spare <= self.num_available_blocks
        if fits and num_prefills is not None:
            fits = self._evict_sparing_conversations(source, num_new + num_spare, num_prefills)
        if fits and self.unsaved_snapshots:
            fits = self._evict(num_new, lambda node, _: node is source)
        if not fits:
            self.prefix_cache.unpin(last_node)
            return None

        self.prefix_cache.now += 1
        if num_tokens:
            self._hit_rate += (match.num_tokens / num_tokens - self._hit_rate) / policy.HALF_LIFE
        snapshot = source.snapshot if match.num_tokens == source.end else None
        if snapshot is not None:
            self.prefix_cache.record_hit(source, num_tokens)

        # The eviction may drop the very snapshot and partial page that were matched. Their blocks then still hold the
        # right bytes, so the sequence takes them over instead of copying them.
        self._evict(num_new)
        state = snapshot or ()
        partial_page = () if source is last_node else (source.page,)
        taken_over: set[int] = set()
        if source.snapshot is None:
            taken_over.update(state)
        else:
            self._queue_for_saving(source)
        if source.key not in last_node.children:
            taken_over.update(partial_page)
        self._allocator.reclaim(taken_over)

        fresh = list(self._allocator.allocate(num_new - len(taken_over)))
        own_state = self._private_copy(state, taken_over, fresh)
        own_partial_page = self._private_copy(partial_page, taken_over, fresh)
        num_for_slot = self.layout.slot_blocks - len(own_state)
        shared_pages = [node.page for node in last_node.path()[1:]]
        return BlockTable(
            last_node,
            slot=(*own_state, *fresh[:num_for_slot]),
            pages=(*shared_pages, *own_partial_page, *fresh[num_for_slot:]),
        )

    def append_slots(self, block_table: BlockTable, num_tokens: int) -> bool:
        """Adds pages until the table has room for this many tokens. Returns False, and adds none, if it cannot."""
        num_new = self.layout.blocks_for(num_tokens) - len(block_table.slot) - len(block_table.pages)
        if num_new > 0:
            if not self._evict(num_new):
                return False
            block_table.pages += self._allocator.allocate(num_new)
        return True

    def num_frees_needed(
        self, match: PrefixMatch, num_tokens: int, num_spare: int, block_tables: Iterable[BlockTable]
    ) -> int | None:
        """How many of `block_tables`, from the first, must be freed for `allocate_slots` to succeed.

        It returns None if all of them are too few. Each one that is freed also lowers `num_spare` by one.
        """
        last_node = _last_full_page(match)
        self.prefix_cache.pin(last_node)
        shortage = self._num_new_blocks(last_node, num_tokens) + num_spare - self.num_available_blocks
        dropped_refs = Counter[TreeNode]()
        count = 0
        for block_table in block_tables:
            count += 1
            shortage -= len(block_table.slot) + len(block_table.own_pages) + 1
            node = block_table.last_node
            dropped_refs[node] += 1
            while node.parent and dropped_refs[node] == node.ref_count and shortage > 0:
                shortage -= 1
                node = node.parent
                dropped_refs[node] += 1
            if shortage <= 0:
                break
        self.prefix_cache.unpin(last_node)
        return count if shortage <= 0 else None

    def plan_snapshots(
        self, match: PrefixMatch, num_prompt_tokens: int, message_ends: Sequence[int], num_cached_tokens: int
    ) -> dict[int, float]:
        """The positions at which a newly admitted prompt should save snapshots, with their probabilities of reuse."""
        positions = policy.snapshot_positions(
            num_prompt_tokens, message_ends, num_cached_tokens, match.num_shared_tokens, self.layout
        )
        if match.num_tokens in positions:  # This one may exist already.
            self.promote_snapshot(match.node, positions[match.num_tokens])
        return positions

    def promote_snapshot(self, node: TreeNode, probability: float) -> None:
        """If the node has a snapshot, this raises its probability of reuse, which may send it to the disk cache."""
        if node.snapshot is not None:
            self.prefix_cache.touch(node, probability)
            self._queue_for_saving(node)

    def reserve_snapshot(self, expected_saving: float) -> tuple[int, ...] | None:
        """Blocks for a step to save a snapshot into, unless they would evict one that should save more tokens.

        There is one block more than the snapshot needs, for a copy of the unfinished page at its position.
        """
        count = self.layout.snapshot_blocks + 1
        if not self._evict(count, lambda _, worth: worth > expected_saving / count):
            return None
        return self._allocator.allocate(count)

    def add_snapshot(
        self, block_table: BlockTable, tokens: TokenView, position: int, reserved: tuple[int, ...], probability: float
    ) -> TreeNode:
        """Gives the prefix cache a snapshot that has been written into reserved blocks.

        A sequence must add its snapshots in order, and each before it caches any later page.
        """
        self.cache_full_pages(block_table, tokens, position)
        if position % PAGE_TOKENS:
            self.storage.copy(block_table.own_pages[:1], reserved[-1:])
        partial_key = page_key(tokens, block_table.last_node.end, position)
        return self._insert_snapshot(block_table.last_node, partial_key, reserved[-1], reserved[:-1], probability)

    def cancel_snapshot(self, reserved: tuple[int, ...]) -> None:
        self._allocator.free(reserved)

    def finish_saving(self, node: TreeNode, is_on_disk: bool) -> None:
        """Lets a snapshot be evicted again, whether or not the disk cache could take it."""
        node.on_disk = is_on_disk
        self.unsaved_snapshots.pop(node, None)
        self.num_releases += 1

    def cache_full_pages(self, block_table: BlockTable, tokens: TokenView, num_computed_tokens: int) -> None:
        """Gives the radix tree the pages that are now full, like vLLM's `cache_blocks`.

        Where the tree has a page for those tokens already, the sequence switches to that one.
        """
        while self.enable_prefix_caching and block_table.last_node.end + PAGE_TOKENS <= num_computed_tokens:
            parent = block_table.last_node
            index = parent.end // PAGE_TOKENS
            node = self._insert_page(
                parent, page_key(tokens, parent.end, num_computed_tokens), block_table.pages[index]
            )
            block_table.last_node = self.prefix_cache.move_pin(parent, node)
            if node.page != block_table.pages[index]:
                block_table.pages = (*block_table.pages[:index], node.page, *block_table.pages[index + 1 :])

    def free(self, block_table: BlockTable) -> None:
        """Frees a sequence's own blocks, and keeps nothing new in the prefix cache."""
        self._allocator.free(block_table.slot + block_table.own_pages)
        self.prefix_cache.unpin(block_table.last_node)
        self.num_releases += 1

    def free_into_cache(
        self, block_table: BlockTable, tokens: TokenView, num_computed_tokens: int, num_pending: int
    ) -> None:
        """Frees a sequence and caches what it has computed. Its state slot becomes the snapshot, without a copy.

        The last `num_pending` tokens are still in the replay buffers, and are committed to the state first.
        """
        if not self.enable_prefix_caching or not num_computed_tokens:
            self.free(block_table)
            return
        self.storage.settle(block_table.slot, num_computed_tokens, num_pending)
        self.cache_full_pages(block_table, tokens, num_computed_tokens)
        state = block_table.slot[: self.layout.snapshot_blocks]
        replay_buffers = block_table.slot[self.layout.snapshot_blocks :]
        own_pages = block_table.own_pages
        self._allocator.free(replay_buffers + own_pages[1:])
        partial_key = page_key(tokens, block_table.last_node.end, num_computed_tokens)
        partial_page = own_pages[0] if own_pages else None
        self._insert_snapshot(block_table.last_node, partial_key, partial_page, state, policy.END)
        self.prefix_cache.unpin(block_table.last_node)
        self.num_releases += 1

    def _num_new_blocks(self, last_node: TreeNode, num_tokens: int) -> int:
        return self.layout.blocks_for(num_tokens) - last_node.end // PAGE_TOKENS

    def _evict(self, num_blocks: int, spares: Callable[[TreeNode, float], bool] = lambda node, worth: False) -> bool:
        """Evicts until this many blocks are free. It spares unsaved snapshots, and those that `spares` is true of."""
        return self.prefix_cache.evict(
            num_blocks, lambda node, worth: node in self.unsaved_snapshots or spares(node, worth)
        )

    def _evict_sparing_conversations(self, source: TreeNode, num_blocks: int, num_prefills: int) -> bool:
        """Waiting for a running request to end is usually quicker than computing a conversation all over again."""
        if self._hit_rate < policy.USEFUL_HIT_RATE:
            return True
        # Each prefill needs room for a snapshot. The newcomer's can take the place of the one that it starts from.
        num_blocks += (num_prefills + 1) * self.layout.snapshot_blocks - len(source.snapshot or ())
        return self._evict(num_blocks, lambda node, _: node is source or self.prefix_cache.is_needed_soon(node))

    def _insert_snapshot(
        self, node: TreeNode, partial_key: bytes, partial_page: int | None, state: tuple[int, ...], probability: float
    ) -> TreeNode:
        """Adds a snapshot that lies the tokens of `partial_key` past `node`, with the page that holds those tokens."""
        if partial_page is not None and partial_key:
            node = self._insert_page(node, partial_key, partial_page)
        elif partial_page is not None:
            self._allocator.free([partial_page])
        self.prefix_cache.add_snapshot(node, state, probability)
        self._queue_for_saving(node)
        return node

    def _insert_page(self, parent: TreeNode, key: bytes, page: int) -> TreeNode:
        """If the tree already has a page for these tokens, the new one is freed."""
        known = parent.children.get(key)
        if known:
            self._allocator.free([page])
            return known
        return self.prefix_cache.add_page(parent, key, page)

    def _queue_for_saving(self, node: TreeNode) -> None:
        if self._saves_to_disk and not node.on_disk and is_worth_saving(node):
            self.unsaved_snapshots[node] = None

    def _private_copy(self, blocks: tuple[int, ...], taken_over: set[int], fresh: list[int]) -> tuple[int, ...]:
        """Copies cached blocks into some from the end of `fresh`, unless the sequence has taken them over."""
        if taken_over.issuperset(blocks):
            return blocks
        copy = tuple(fresh.pop() for _ in blocks)
        self.storage.copy(blocks, copy)
        return copy


def is_worth_saving(node: TreeNode) -> bool:
    """The disk cache takes no snapshot from the middle of a prompt, and none that its conversation has passed."""
    return node.reuse_probability > policy.ASIDE


def _last_full_page(match: PrefixMatch) -> TreeNode:
    if match.num_tokens % PAGE_TOKENS and match.node.parent:
        return match.node.parent
    return match.node
