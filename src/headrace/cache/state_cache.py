"""Hands the pool's blocks to sequences, starting each from the deepest state that is already known."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from headrace.cache import policy
from headrace.cache.allocator import Allocator
from headrace.cache.disk import DiskTier, Snapshot
from headrace.cache.prefixes import Prefixes
from headrace.cache.tree import Match, Node, find, page_key
from headrace.core.plan import Blocks
from headrace.core.state import PAGE_TOKENS, StateLayout
from headrace.core.tokens import TokenView


@dataclass
class Holding:
    """One sequence's blocks. The pages up to `tip` are the tree's and are never written again; the rest are its own."""

    tip: Node
    slot: tuple[int, ...]
    pages: tuple[int, ...]

    @property
    def own_pages(self) -> tuple[int, ...]:
        return self.pages[self.tip.end // PAGE_TOKENS :]


class StateCache:
    def __init__(
        self, layout: StateLayout, blocks: int, contents: Blocks, reuse: bool = True, disk: DiskTier | None = None
    ) -> None:
        self.layout, self.blocks, self.reuse = layout, blocks, reuse
        self._contents, self.disk = contents, disk
        self._allocator, self._hit_rate = Allocator(blocks), 0.0
        self.prefixes = Prefixes(layout, self._allocator, disk)

    @property
    def used(self) -> int:
        """The blocks that running sequences hold. All others are free or can be freed."""
        return self.blocks - self.available

    @property
    def available(self) -> int:
        return self._allocator.free + self.prefixes.idle_blocks

    @property
    def touched(self) -> int:
        """The blocks that have ever been used, and so take memory."""
        return self._allocator.touched

    def find(self, tokens: TokenView, limit: int, salt: bytes) -> Match:
        """The deepest state for at most `limit` tokens, fetched from disk if need be. Valid until the cache changes."""
        while True:
            match = find(self.prefixes.root(salt), tokens, limit, bool(self.layout.checkpoint_blocks))
            stored = self.disk.deepest(salt, tokens, limit) if self.disk else 0
            if not self.disk or stored <= match.position or self.layout.blocks_for(len(tokens)) > self.available:
                return match
            with self.disk.open(salt, tokens, stored) as snapshot:
                self._fetch(snapshot, tokens, stored, salt)  # succeeds, or else the tier forgets the file at fault

    def find_pages(self, tokens: TokenView, limit: int, salt: bytes) -> Match:
        """The whole pages that are here already, for a sequence whose other state will be written into its blocks."""
        node = find(self.prefixes.root(salt), tokens, limit, needs_checkpoint=False).node
        while node.parent and (node.is_partial or node.key != page_key(tokens, node.parent.end, limit)):
            node = node.parent
        return Match(node, node.end, node.end)

    def acquire(self, match: Match, tokens: int, spare: int, prompts: int | None) -> Holding | None:
        """Blocks for a sequence of this length that holds the matched state, if `spare` more would still fit.

        A sequence that can wait gives `prompts`, the running ones that have yet to take their checkpoints. It is then
        also refused if it, or they, would have to evict a live conversation.
        """
        source = match.node
        tip = _last_whole_page(match)
        lacking = self._blocks_after(tip, tokens)
        self.prefixes.pin(tip)
        fits = lacking + spare <= self.available
        if not fits or (prompts is not None and not self._fits_beside_conversations(source, lacking + spare, prompts)):
            self.prefixes.unpin(tip)
            return None
        self.prefixes.now += 1
        if tokens:  # A lender whose checkpoint has been evicted is left with none.
            self._hit_rate += (match.position / tokens - self._hit_rate) / policy.HALF_LIFE
        checkpoint = source.checkpoint if match.position == source.end else None
        if checkpoint is not None:
            policy.note_hit(source)
            self.prefixes.touch(source)

        # Making room may evict the very state that is wanted. Its blocks are then taken over instead of copied.
        self.prefixes.make_room(lacking)
        state = checkpoint or ()
        last_page: tuple[int, ...] = () if source is tip else (source.page,)
        moved = {*(state if source.checkpoint is None else ()), *(() if source.key in tip.children else last_page)}
        self._allocator.take_back(moved)
        fresh = list(self._allocator.take(lacking - len(moved)))
        state, last_page = (self._own_copy(blocks, moved, fresh) for blocks in (state, last_page))
        for_slot = self.layout.slot_blocks - len(state)
        shared_pages = [node.page for node in tip.path()[1:]]
        return Holding(tip, (*state, *fresh[:for_slot]), (*shared_pages, *last_page, *fresh[for_slot:]))

    def releases_needed(self, match: Match, tokens: int, spare: int, holdings: Iterable[Holding]) -> int | None:
        """How many of `holdings`, from the first, must be released before `acquire` succeeds. None if all are too few.

        Each release also lowers `spare` by one. Nothing is released here.
        """
        tip = _last_whole_page(match)
        self.prefixes.pin(tip)
        shortage = self._blocks_after(tip, tokens) + spare - self.available
        lost_users = Counter[Node]()
        count = 0
        for holding in holdings:
            count += 1
            shortage -= len(holding.slot) + len(holding.own_pages) + 1
            node = holding.tip
            lost_users[node] += 1
            while node.parent and lost_users[node] == node.users and shortage > 0:
                shortage -= 1
                node = node.parent
                lost_users[node] += 1
            if shortage <= 0:
                break
        self.prefixes.unpin(tip)
        return count if shortage <= 0 else None

    def grow(self, holding: Holding, tokens: int) -> bool:
        """Makes room for this many tokens, or changes nothing and returns False."""
        lacking = self.layout.blocks_for(tokens) - len(holding.slot) - len(holding.pages)
        if lacking > 0:
            if not self.prefixes.make_room(lacking):
                return False
            holding.pages += self._allocator.take(lacking)
        return True

    def reserve_checkpoint(self, saving: float) -> tuple[int, ...] | None:
        """Blocks for a step to save a checkpoint into, if the tokens that it should save are worth the room."""
        blocks = self.layout.checkpoint_blocks
        fits = self.prefixes.make_room(blocks + 1, lambda node, worth: worth > saving / (blocks + 1))
        return self._allocator.take(blocks + 1) if fits else None  # the last is for a copy of an unfinished page

    def add_checkpoint(
        self, holding: Holding, tokens: TokenView, position: int, reserved: tuple[int, ...], chance: float
    ) -> None:
        """Once a step has saved it. A sequence adds its checkpoints in order, and before it shares later pages."""
        self.share_pages(holding, tokens, position)
        if position % PAGE_TOKENS:
            self._contents.copy(holding.own_pages[:1], reserved[-1:])
        self._keep(holding.tip, page_key(tokens, holding.tip.end, position), reserved[-1], reserved[:-1], chance)

    def cancel_checkpoint(self, reserved: tuple[int, ...]) -> None:
        self._allocator.give(reserved)

    def share_pages(self, holding: Holding, tokens: TokenView, computed: int) -> None:
        """Gives the tree the pages that are now full. Where it has one already, the sequence uses that instead."""
        while self.reuse and holding.tip.end + PAGE_TOKENS <= computed:
            index, key = holding.tip.end // PAGE_TOKENS, page_key(tokens, holding.tip.end, computed)
            holding.tip = self.prefixes.move_pin(holding.tip, self._child(holding.tip, key, holding.pages[index]))
            if holding.tip.page != holding.pages[index]:
                holding.pages = (*holding.pages[:index], holding.tip.page, *holding.pages[index + 1 :])

    def release(self, holding: Holding, tokens: TokenView, computed: int, pending: int) -> None:
        """Ends a sequence. What it `computed` is kept: its own blocks become the checkpoint, so nothing is copied."""
        if not self.reuse or not computed:
            self._allocator.give(holding.slot + holding.own_pages)
        else:
            self._contents.settle(holding.slot, computed, pending)
            self.share_pages(holding, tokens, computed)
            state, own, key = (
                self.layout.checkpoint_blocks,
                holding.own_pages,
                page_key(tokens, holding.tip.end, computed),
            )
            self._allocator.give(holding.slot[state:] + own[1:])
            self._keep(holding.tip, key, own[0] if own else None, holding.slot[:state], policy.END)
        self.prefixes.unpin(holding.tip)

    def _blocks_after(self, tip: Node, tokens: int) -> int:
        return self.layout.blocks_for(tokens) - tip.end // PAGE_TOKENS

    def _fits_beside_conversations(self, source: Node, blocks: int, prompts: int) -> bool:
        """Waiting for a running request to end is usually quicker than computing a conversation all over again."""
        if self._hit_rate < policy.USEFUL_HIT_RATE:
            return True
        # Its own checkpoint can take the place of the one that it starts from.
        blocks += (prompts + 1) * self.layout.checkpoint_blocks - len(source.checkpoint or ())
        return self.prefixes.make_room(
            blocks, lambda node, _: node is source or policy.is_live(node, self.prefixes.now)
        )

    def _keep(self, tip: Node, key: bytes, page: int | None, state: tuple[int, ...], chance: float) -> None:
        """Takes a checkpoint that lies `key` past `tip`, and the page that holds those tokens, if there are any."""
        if page is not None and key:
            tip = self._child(tip, key, page)
        elif page is not None:
            self._allocator.give([page])
        self.prefixes.add_checkpoint(tip, state, chance)

    def _child(self, parent: Node, key: bytes, page: int) -> Node:
        if known := parent.children.get(key):
            self._allocator.give([page])
        return known or self.prefixes.add_page(parent, key, page)

    def _own_copy(self, blocks: tuple[int, ...], moved: set[int], fresh: list[int]) -> tuple[int, ...]:
        if moved.issuperset(blocks):
            return blocks
        copy = tuple(fresh.pop() for _ in blocks)
        self._contents.copy(blocks, copy)
        return copy

    def _fetch(self, snapshot: Snapshot, tokens: TokenView, position: int, salt: bytes) -> None:
        """Reads a snapshot into the tree, apart from the pages that are there already."""
        self.prefixes.pin(tip := self.prefixes.root(salt))
        while tip.end < position:
            key = page_key(tokens, tip.end, position)
            if key not in tip.children:
                self.prefixes.make_room(1)
                page = self._allocator.take(1)
                if not snapshot.read_page(tip.end // PAGE_TOKENS, page):
                    self._allocator.give(page)
                    break
                self.prefixes.add_page(tip, key, page[0])
            tip = self.prefixes.move_pin(tip, tip.children[key])
        else:
            self.prefixes.make_room(self.layout.checkpoint_blocks)
            state = self._allocator.take(self.layout.checkpoint_blocks)
            if snapshot.read_checkpoint(state):
                tip.on_disk = True
                self.prefixes.add_checkpoint(tip, state, policy.TAIL)
            else:
                self._allocator.give(state)
        self.prefixes.unpin(tip)


def _last_whole_page(match: Match) -> Node:
    return match.node.parent if match.position % PAGE_TOKENS and match.node.parent else match.node
