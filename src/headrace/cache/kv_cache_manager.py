"""Hands the pool's blocks to sequences, starting each from the deepest state that is already known."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from headrace.cache import policy
from headrace.cache.block_allocator import BlockAllocator
from headrace.cache.disk import DiskCache, StoredPrefix
from headrace.cache.prefix_cache import PrefixCache
from headrace.cache.radix_tree import PrefixMatch, TreeNode, match_prefix, page_key
from headrace.core.plan import BlockStorage
from headrace.core.state import PAGE_TOKENS, StateLayout
from headrace.core.tokens import TokenView


@dataclass
class BlockTable:
    """One sequence's blocks. The pages up to `tip` are the tree's and are never written again; the rest are its own."""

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
        blocks: int,
        contents: BlockStorage,
        reuse: bool = True,
        disk: DiskCache | None = None,
    ) -> None:
        self.layout, self.num_blocks, self.enable_prefix_caching = layout, blocks, reuse
        self._contents, self.disk = contents, disk
        self._allocator, self._hit_rate = BlockAllocator(blocks), 0.0
        self.prefix_cache = PrefixCache(layout, self._allocator, disk)

    @property
    def num_used_blocks(self) -> int:
        """The blocks that running sequences hold. All others are free or can be freed."""
        return self.num_blocks - self.num_available_blocks

    @property
    def num_available_blocks(self) -> int:
        return self._allocator.num_free + self.prefix_cache.idle_blocks

    @property
    def num_touched_blocks(self) -> int:
        """The blocks that have ever been used, and so take memory."""
        return self._allocator.touched

    def match_prefix(self, tokens: TokenView, limit: int, salt: bytes) -> PrefixMatch:
        """The deepest state for at most `limit` tokens, fetched from disk if need be. Valid until the cache changes."""
        while True:
            match = match_prefix(self.prefix_cache.root(salt), tokens, limit, bool(self.layout.snapshot_blocks))
            stored = self.disk.deepest(salt, tokens, limit) if self.disk else 0
            if (
                not self.disk
                or stored <= match.num_tokens
                or self.layout.blocks_for(len(tokens)) > self.num_available_blocks
            ):
                return match
            with self.disk.open(salt, tokens, stored) as snapshot:
                self._fetch(snapshot, tokens, stored, salt)  # succeeds, or else the tier forgets the file at fault

    def match_pages(self, tokens: TokenView, limit: int, salt: bytes) -> PrefixMatch:
        """The whole pages that are here already, for a sequence whose other state will be written into its blocks."""
        node = match_prefix(self.prefix_cache.root(salt), tokens, limit, needs_snapshot=False).node
        while node.parent and (node.is_partial or node.key != page_key(tokens, node.parent.end, limit)):
            node = node.parent
        return PrefixMatch(node, node.end, node.end)

    def allocate_slots(self, match: PrefixMatch, tokens: int, spare: int, prompts: int | None) -> BlockTable | None:
        """Blocks for a sequence of this length that holds the matched state, if `spare` more would still fit.

        A sequence that can wait gives `prompts`, the running ones that have yet to take their checkpoints. It is then
        also refused if it, or they, would have to evict a live conversation.
        """
        source = match.node
        tip = _last_whole_page(match)
        lacking = self._blocks_after(tip, tokens)
        self.prefix_cache.pin(tip)
        fits = lacking + spare <= self.num_available_blocks
        if not fits or (prompts is not None and not self._fits_beside_conversations(source, lacking + spare, prompts)):
            self.prefix_cache.unpin(tip)
            return None
        self.prefix_cache.now += 1
        if tokens:  # A lender whose checkpoint has been evicted is left with none.
            self._hit_rate += (match.num_tokens / tokens - self._hit_rate) / policy.HALF_LIFE
        checkpoint = source.snapshot if match.num_tokens == source.end else None
        if checkpoint is not None:
            policy.note_hit(source)
            self.prefix_cache.touch(source)

        # Making room may evict the very state that is wanted. Its blocks are then taken over instead of copied.
        self.prefix_cache.evict(lacking)
        state = checkpoint or ()
        last_page: tuple[int, ...] = () if source is tip else (source.page,)
        moved = {*(state if source.snapshot is None else ()), *(() if source.key in tip.children else last_page)}
        self._allocator.reclaim(moved)
        fresh = list(self._allocator.allocate(lacking - len(moved)))
        state, last_page = (self._own_copy(blocks, moved, fresh) for blocks in (state, last_page))
        for_slot = self.layout.slot_blocks - len(state)
        shared_pages = [node.page for node in tip.path()[1:]]
        return BlockTable(tip, (*state, *fresh[:for_slot]), (*shared_pages, *last_page, *fresh[for_slot:]))

    def releases_needed(
        self, match: PrefixMatch, tokens: int, spare: int, block_tables: Iterable[BlockTable]
    ) -> int | None:
        """How many of `holdings`, from the first, must be released before `acquire` succeeds. None if all are too few.

        Each release also lowers `spare` by one. Nothing is released here.
        """
        tip = _last_whole_page(match)
        self.prefix_cache.pin(tip)
        shortage = self._blocks_after(tip, tokens) + spare - self.num_available_blocks
        lost_users = Counter[TreeNode]()
        count = 0
        for block_table in block_tables:
            count += 1
            shortage -= len(block_table.slot) + len(block_table.own_pages) + 1
            node = block_table.last_node
            lost_users[node] += 1
            while node.parent and lost_users[node] == node.ref_count and shortage > 0:
                shortage -= 1
                node = node.parent
                lost_users[node] += 1
            if shortage <= 0:
                break
        self.prefix_cache.unpin(tip)
        return count if shortage <= 0 else None

    def append_slots(self, block_table: BlockTable, tokens: int) -> bool:
        """Makes room for this many tokens, or changes nothing and returns False."""
        lacking = self.layout.blocks_for(tokens) - len(block_table.slot) - len(block_table.pages)
        if lacking > 0:
            if not self.prefix_cache.evict(lacking):
                return False
            block_table.pages += self._allocator.allocate(lacking)
        return True

    def reserve_snapshot(self, saving: float) -> tuple[int, ...] | None:
        """Blocks for a step to save a checkpoint into, if the tokens that it should save are worth the room."""
        blocks = self.layout.snapshot_blocks
        fits = self.prefix_cache.evict(blocks + 1, lambda node, worth: worth > saving / (blocks + 1))
        return self._allocator.allocate(blocks + 1) if fits else None  # the last is for a copy of an unfinished page

    def add_snapshot(
        self, block_table: BlockTable, tokens: TokenView, position: int, reserved: tuple[int, ...], chance: float
    ) -> None:
        """Once a step has saved it. A sequence adds its checkpoints in order, and before it shares later pages."""
        self.cache_full_pages(block_table, tokens, position)
        if position % PAGE_TOKENS:
            self._contents.copy(block_table.own_pages[:1], reserved[-1:])
        self._keep(
            block_table.last_node,
            page_key(tokens, block_table.last_node.end, position),
            reserved[-1],
            reserved[:-1],
            chance,
        )

    def cancel_snapshot(self, reserved: tuple[int, ...]) -> None:
        self._allocator.free(reserved)

    def cache_full_pages(self, block_table: BlockTable, tokens: TokenView, computed: int) -> None:
        """Gives the tree the pages that are now full. Where it has one already, the sequence uses that instead."""
        while self.enable_prefix_caching and block_table.last_node.end + PAGE_TOKENS <= computed:
            index, key = block_table.last_node.end // PAGE_TOKENS, page_key(tokens, block_table.last_node.end, computed)
            block_table.last_node = self.prefix_cache.move_pin(
                block_table.last_node, self._child(block_table.last_node, key, block_table.pages[index])
            )
            if block_table.last_node.page != block_table.pages[index]:
                block_table.pages = (
                    *block_table.pages[:index],
                    block_table.last_node.page,
                    *block_table.pages[index + 1 :],
                )

    def free(self, block_table: BlockTable, tokens: TokenView, computed: int, pending: int) -> None:
        """Ends a sequence. What it `computed` is kept: its own blocks become the checkpoint, so nothing is copied."""
        if not self.enable_prefix_caching or not computed:
            self._allocator.free(block_table.slot + block_table.own_pages)
        else:
            self._contents.settle(block_table.slot, computed, pending)
            self.cache_full_pages(block_table, tokens, computed)
            state, own, key = (
                self.layout.snapshot_blocks,
                block_table.own_pages,
                page_key(tokens, block_table.last_node.end, computed),
            )
            self._allocator.free(block_table.slot[state:] + own[1:])
            self._keep(block_table.last_node, key, own[0] if own else None, block_table.slot[:state], policy.END)
        self.prefix_cache.unpin(block_table.last_node)

    def _blocks_after(self, tip: TreeNode, tokens: int) -> int:
        return self.layout.blocks_for(tokens) - tip.end // PAGE_TOKENS

    def _fits_beside_conversations(self, source: TreeNode, blocks: int, prompts: int) -> bool:
        """Waiting for a running request to end is usually quicker than computing a conversation all over again."""
        if self._hit_rate < policy.USEFUL_HIT_RATE:
            return True
        # Its own checkpoint can take the place of the one that it starts from.
        blocks += (prompts + 1) * self.layout.snapshot_blocks - len(source.snapshot or ())
        return self.prefix_cache.evict(
            blocks, lambda node, _: node is source or policy.is_live(node, self.prefix_cache.now)
        )

    def _keep(self, tip: TreeNode, key: bytes, page: int | None, state: tuple[int, ...], chance: float) -> None:
        """Takes a checkpoint that lies `key` past `tip`, and the page that holds those tokens, if there are any."""
        if page is not None and key:
            tip = self._child(tip, key, page)
        elif page is not None:
            self._allocator.free([page])
        self.prefix_cache.add_snapshot(tip, state, chance)

    def _child(self, parent: TreeNode, key: bytes, page: int) -> TreeNode:
        if known := parent.children.get(key):
            self._allocator.free([page])
        return known or self.prefix_cache.add_page(parent, key, page)

    def _own_copy(self, blocks: tuple[int, ...], moved: set[int], fresh: list[int]) -> tuple[int, ...]:
        if moved.issuperset(blocks):
            return blocks
        copy = tuple(fresh.pop() for _ in blocks)
        self._contents.copy(blocks, copy)
        return copy

    def _fetch(self, snapshot: StoredPrefix, tokens: TokenView, position: int, salt: bytes) -> None:
        """Reads a snapshot into the tree, apart from the pages that are there already."""
        self.prefix_cache.pin(tip := self.prefix_cache.root(salt))
        while tip.end < position:
            key = page_key(tokens, tip.end, position)
            if key not in tip.children:
                self.prefix_cache.evict(1)
                page = self._allocator.allocate(1)
                if not snapshot.read_page(tip.end // PAGE_TOKENS, page):
                    self._allocator.free(page)
                    break
                self.prefix_cache.add_page(tip, key, page[0])
            tip = self.prefix_cache.move_pin(tip, tip.children[key])
        else:
            self.prefix_cache.evict(self.layout.snapshot_blocks)
            state = self._allocator.allocate(self.layout.snapshot_blocks)
            if snapshot.read_checkpoint(state):
                tip.on_disk = True
                self.prefix_cache.add_snapshot(tip, state, policy.TAIL)
            else:
                self._allocator.free(state)
        self.prefix_cache.unpin(tip)


def _last_whole_page(match: PrefixMatch) -> TreeNode:
    return match.node.parent if match.num_tokens % PAGE_TOKENS and match.node.parent else match.node
