"""Followers must rebuild exactly the driver's plans from differences between block tables. No rank is started."""

import pickle
import random
from itertools import count

import pytest

from headrace.core.plan import Span, StepPlan
from headrace.worker.block_table_diffs import PlanDecoder, PlanEncoder

SLOT_SIZES = pytest.mark.parametrize("slot_blocks", [0, 40], ids=["pages only", "with a state slot"])


class Wire:
    """An encoder and a decoder, with a pickle between them as there is between two ranks."""

    def __init__(self):
        self.encoder = PlanEncoder()
        self.decoder = PlanDecoder()

    def send(self, tables, drafting=False):
        """Sends a plan with one span for each (slot, pages), checks what arrives, and returns the bytes sent."""
        spans = tuple(Span(index, (index,), slot, pages) for index, (slot, pages) in enumerate(tables))
        plan = StepPlan(spans, drafting)
        data = pickle.dumps(self.encoder.encode(plan))
        self.received = self.decoder.decode(pickle.loads(data))
        assert self.received == plan
        return len(data)


@SLOT_SIZES
@pytest.mark.parametrize("seed", range(10))
def test_followers_rebuild_every_plan(seed, slot_blocks):
    """Freed blocks are reused first, so new requests often take the slots and last pages of finished ones."""
    rng = random.Random(seed)
    wire = Wire()
    free = list(range(5000))
    tables = []

    def allocate(num_blocks):
        return tuple(free.pop() for _ in range(num_blocks))

    def release(blocks):
        in_use = {block for slot, pages in tables for block in slot + pages}
        free.extend(set(blocks) - in_use)

    for _ in range(400):
        action = rng.choice(["admit", "grow", "grow", "share", "preempt"]) if tables else "admit"
        if action == "admit":
            cached_pages = rng.choice(tables)[1] if tables else ()
            prefix = cached_pages[: rng.randint(0, len(cached_pages))]
            tables.append((allocate(slot_blocks), prefix + allocate(rng.randint(0, 12))))
        else:
            slot, pages = tables.pop(rng.randrange(len(tables)))
            if action == "preempt":
                release(slot + pages)
            elif action == "share" and pages:
                index = rng.randrange(len(pages))
                tables.append((slot, pages[:index] + allocate(1) + pages[index + 1 :]))
                release(pages[index : index + 1])
            else:
                tables.append((slot, pages + allocate(rng.choice([1, 1, 5]))))
        scheduled = rng.sample(tables, rng.randint(0, min(len(tables), 4)))
        wire.send(scheduled[: rng.randint(0, len(scheduled))], drafting=True)
        wire.send(scheduled)


@SLOT_SIZES
def test_a_decode_step_sends_no_more_at_a_long_context(slot_blocks):
    """Eight requests share a prefix of 4,000 pages, grow, have pages replaced by shared ones, and take turns."""
    wire = Wire()
    blocks = count()

    def allocate(num_blocks):
        return tuple(next(blocks) for _ in range(num_blocks))

    prefix = allocate(4000)
    tables = [(allocate(slot_blocks), prefix + allocate(2)) for _ in range(8)]
    assert wire.send(tables) > 8 * 4000
    sizes = []
    for _ in range(30):
        sizes.append(wire.send(tables[:3], drafting=True))
        sizes.append(wire.send(tables[::-1]))
        tables = [(slot, pages + allocate(1)) for slot, pages in tables]
        sizes.append(wire.send(tables))
        tables = [(slot, pages[:-1] + allocate(2)) for slot, pages in tables]
        sizes.append(wire.send(tables))
        tables = [(slot, pages[:2000] + allocate(1) + pages[2001:]) for slot, pages in tables]
        sizes.append(wire.send(tables))
    assert max(sizes) < 1000


def test_an_unchanged_table_arrives_as_the_same_tuples():
    """`StepTables` compares by identity, and skips a table that it has written already."""
    wire = Wire()
    tables = [((1, 2), (3, 4, 5))]
    wire.send(tables)
    (first,) = wire.received.spans
    wire.send(tables)
    (second,) = wire.received.spans
    assert second.slot is first.slot
    assert second.pages is first.pages


def test_the_tables_of_finished_requests_are_forgotten():
    wire = Wire()
    tables = [((), tuple(range(1000 * request, 1000 * request + 500))) for request in range(100)]
    for table in tables:
        wire.send([table])
    assert wire.send(tables[-1:]) < 500
    assert wire.send(tables[:1]) > 1000
