"""Sends follower ranks only what has changed in each block table.

A block table grows with the context, yet most steps leave it as it was. So the driver and each follower keep the same
cache of recent tables, and a step's plan carries each table as its difference from one of those.

A plan does not say which request a span belongs to, so tables are looked up by their last pages. A wrong match costs
only bytes: the difference is always taken from a table that both ends have.
"""

from collections import OrderedDict
from dataclasses import replace
from typing import NamedTuple

from headrace.core.plan import Span, StepPlan

# Between two steps, the prefix cache may swap a table's last page for a shared one, and a new page may be appended.
# So a table is filed under its last two pages, and looked up by its last three.
_FILED_PAGES = 2
_SEARCHED_PAGES = 3
# The cache has room for twice as many tables as the largest plan so far had spans, and for this many more.
_SPARE_TABLES = 16


class BlockTableDiff(NamedTuple):
    """Turns a cached block table, the base, into a span's own."""

    base_key: int | None  # The page that the base is filed under. With None, the base is the empty table.
    slot: tuple[int, ...] | None  # None if the state slot is the same as the base's.
    num_kept_pages: int  # The base's pages after these are dropped.
    replaced_pages: tuple[tuple[int, int], ...]  # Each is an index among the kept pages, and the block now there.
    appended_pages: tuple[int, ...]


class EncodedPlan(NamedTuple):
    plan: StepPlan  # Its spans have empty slots and no pages.
    diffs: tuple[BlockTableDiff, ...]  # One for each span.


class _Blocks(NamedTuple):
    slot: tuple[int, ...]
    pages: tuple[int, ...]


_EMPTY = _Blocks(slot=(), pages=())


class _RecentTables:
    """Block tables by their last pages. The two ends add the same tables in the same order, so they evict the same."""

    def __init__(self) -> None:
        self._tables: OrderedDict[int, _Blocks] = OrderedDict()  # The one that was added longest ago comes first.
        self._max_spans = 0

    def find_key(self, pages: tuple[int, ...]) -> int | None:
        """Returns the key of the cached table that these pages most likely came from, if there is one."""
        for page in reversed(pages[-_SEARCHED_PAGES:]):
            if page in self._tables:
                return page
        return None

    def get(self, key: int | None) -> _Blocks:
        return _EMPTY if key is None else self._tables[key]

    def add_plan(self, plan: StepPlan) -> None:
        for span in plan.spans:
            table = _Blocks(span.slot, span.pages)
            for page in span.pages[-_FILED_PAGES:]:
                self._tables[page] = table
                self._tables.move_to_end(page)
        self._max_spans = max(self._max_spans, len(plan.spans))
        max_keys = _FILED_PAGES * (2 * self._max_spans + _SPARE_TABLES)
        while len(self._tables) > max_keys:
            self._tables.popitem(last=False)


class PlanEncoder:
    """The driver's end. Each follower's `PlanDecoder` must decode every plan that this encodes, in the same order."""

    def __init__(self) -> None:
        self._recent = _RecentTables()

    def encode(self, plan: StepPlan) -> EncodedPlan:
        diffs = tuple(self._diff(span) for span in plan.spans)
        self._recent.add_plan(plan)
        spans = tuple(replace(span, slot=(), pages=()) for span in plan.spans)
        return EncodedPlan(replace(plan, spans=spans), diffs)

    def _diff(self, span: Span) -> BlockTableDiff:
        key = self._recent.find_key(span.pages)
        base = self._recent.get(key)
        num_kept = min(len(base.pages), len(span.pages))
        replaced: tuple[tuple[int, int], ...] = ()
        # The scheduler passes the very same tuple until a table changes, so most steps compare no page.
        if span.pages is not base.pages and span.pages[:num_kept] != base.pages[:num_kept]:
            replaced = tuple((i, span.pages[i]) for i in range(num_kept) if span.pages[i] != base.pages[i])
        if len(replaced) > num_kept // 3:
            # The base belongs to an unrelated request. Plain pages are shorter than pairs with their indices.
            num_kept = 0
            replaced = ()
        return BlockTableDiff(
            base_key=key,
            slot=None if span.slot == base.slot else span.slot,
            num_kept_pages=num_kept,
            replaced_pages=replaced,
            appended_pages=span.pages[num_kept:],
        )


class PlanDecoder:
    """A follower's end, which rebuilds the plans that a `PlanEncoder` was given."""

    def __init__(self) -> None:
        self._recent = _RecentTables()

    def decode(self, encoded: EncodedPlan) -> StepPlan:
        spans = tuple(self._apply(diff, span) for diff, span in zip(encoded.diffs, encoded.plan.spans, strict=True))
        plan = replace(encoded.plan, spans=spans)
        self._recent.add_plan(plan)
        return plan

    def _apply(self, diff: BlockTableDiff, span: Span) -> Span:
        base = self._recent.get(diff.base_key)
        pages = base.pages[: diff.num_kept_pages]
        if diff.replaced_pages:
            edited = list(pages)
            for index, block in diff.replaced_pages:
                edited[index] = block
            pages = tuple(edited)
        slot = base.slot if diff.slot is None else diff.slot
        return replace(span, slot=slot, pages=pages + diff.appended_pages)
