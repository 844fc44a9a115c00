"""The real engine, scheduler, cache and speculator around a model runner without tensors."""

from array import array
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from headrace.cache.disk import DiskCache
from headrace.cache.files import CacheFiles
from headrace.core.plan import SpanResult, TokenLogprobs
from headrace.core.request import Request
from headrace.core.sampling import SamplingParams
from headrace.core.state import (
    PAGE_TOKENS,
    REPLAY_BUFFER_TOKENS,
    Format,
    PerSequence,
    PerToken,
    ReplayBuffer,
    StateLayout,
)
from headrace.engine.builder import build_engine
from headrace.engine.executor import InlineExecutor
from headrace.scheduler.config import SchedulerConfig
from headrace.speculation.mtp_proposer import MtpProposer
from headrace.speculation.speculator import Speculator

# A block is 64 words of 8 bytes. A hybrid slot is two blocks of state and one for the replay buffer.
PAGES, STATE = PerToken("pages", 1, 2, Format.FLOAT32), PerSequence("state", 2, 64, 2, Format.FLOAT32)
HYBRID = StateLayout([PAGES, STATE, ReplayBuffer("replay", 1, REPLAY_BUFFER_TOKENS, 2, Format.FLOAT32, STATE)])
ATTENTION_ONLY = StateLayout([PAGES])


def fold(state, tokens):
    for token in tokens:
        state = hash((int(state), int(token)))
    return state


def next_token(state):
    return state % 3  # With so few tokens, n-gram drafts are often right and often wrong.


def as_logprob(state):
    return -float(state % 2**24)  # Exact in float32.


class HashRunner:
    """Every kind of state is a hash of the tokens consumed, and each is checked against the others before use."""

    def __init__(self, layout, blocks):
        self.layout = layout
        self.memory = np.zeros((blocks, PAGE_TOKENS), np.int64)
        self.blocks = self
        self.plans = []
        self.wrong_drafts = 3  # One draft in this many is wrong.

    def run(self, plan):
        if plan.drafting:
            return [self._draft(span) for span in plan.spans]
        self.plans.append(plan)
        written = [b for span in plan.spans for b in span.slot + span.pages[span.start // PAGE_TOKENS :]]
        written += [block for span in plan.spans for save in span.saves for block in save.blocks]
        assert len(written) == len(set(written))
        assert not set(written) & {b for span in plan.spans for b in span.pages[: span.start // PAGE_TOKENS]}
        return [self._advance(span) for span in plan.spans]

    def copy(self, source, target):
        self.memory[list(target)] = self.memory[list(source)]

    def settle(self, slot, position, pending):
        if slot:
            self.memory[list(slot[:2])] = self._replayed(slot, position, pending)

    def read(self, kind, blocks):
        return [
            self.memory[blocks[index]].view(np.uint8)[at : at + size].data
            for index, at, size in self.layout.byte_ranges[kind]
        ]

    def write(self, kind, blocks, data):
        for run in self.read(kind, blocks):
            run[:], data = data[: len(run)], data[len(run) :]

    def _entry(self, span, position):
        return span.pages[position // PAGE_TOKENS], position % PAGE_TOKENS

    def _replayed(self, slot, position, pending):
        assert self.memory[slot[0], 0] == self.memory[slot[1], -1]
        waiting = [self.memory[slot[2], at % REPLAY_BUFFER_TOKENS] for at in range(position - pending, position)]
        return fold(int(self.memory[slot[0], 0]), waiting)

    def _before(self, span):
        return int(self.memory[self._entry(span, span.start - 1)]) if span.start else 0

    def _draft(self, span):
        self.memory[self._entry(span, span.start)] = state = fold(self._before(span), span.tokens)
        return SpanResult([next_token(state + (state // 7 % self.wrong_drafts == 0))])

    def _advance(self, span):
        state, settled, states = self._before(span), span.end - span.unsettled, []
        assert span.unsettled <= REPLAY_BUFFER_TOKENS or not span.slot
        assert settled > span.start or settled == span.start - span.pending
        if span.slot and span.start:
            assert self._replayed(span.slot, span.start, span.pending) == state
        for at, token in enumerate(span.tokens, span.start):
            self.memory[self._entry(span, at)] = state = fold(state, [token])
            states.append(state)
            if span.slot and at >= settled:
                self.memory[span.slot[2], at % REPLAY_BUFFER_TOKENS] = token
        for position, blocks in [(settled, span.slot[:2]), *((save.position, save.blocks) for save in span.saves)]:
            if position > span.start:
                self.memory[list(blocks)] = states[position - span.start - 1]
        result = SpanResult([next_token(state) for state in states[len(states) - len(span.draws) :]])
        if scoring := span.scoring:
            rows = enumerate(scoring.tokens, scoring.first_row)
            result.scored = [TokenLogprobs(token, as_logprob(states[row]), ()) for row, token in rows]
        if span.draws:  # The last page says nothing about the others, so the result sums them all.
            checksum = self.memory[list(span.pages)].ravel()[: span.end - len(span.drafts)].sum()
            result.logprobs = [TokenLogprobs(0, int(checksum), ())] + [None] * len(span.drafts)
        return result


class PipelinedExecutor(InlineExecutor):
    """Keeps several batches in flight, and runs each only when its result, or a later one's, is asked for."""

    max_concurrent_batches = 3

    def __init__(self, runner):
        super().__init__(runner)
        self.queued = []

    def submit(self, plan):
        future = DeferredFuture(self)
        self.queued.append((plan, future))
        return future

    def run_until(self, future):
        while not future.done():
            plan, earliest = self.queued.pop(0)
            earliest.set_result(self.runner.run(plan))


class DeferredFuture(Future):
    def __init__(self, executor):
        super().__init__()
        self.executor = executor

    def result(self, timeout=None):
        self.executor.run_until(self)
        return super().result()


def make_engine(
    blocks=100,
    layout=HYBRID,
    runner=HashRunner,
    reuse=False,
    disk=None,
    speculate=None,
    executor=InlineExecutor,
    connectors=(),
    encoder=None,
    **limits,
):
    """`disk` is a DiskCache, or a folder and a size. `limits` are the fields of the SchedulerConfig."""
    runner = runner(layout, blocks)
    runner.encoder = encoder
    executor = executor(runner)
    if isinstance(disk, tuple):
        disk = DiskCache(CacheFiles(*disk), b"fake", layout)
    speculator = None
    if speculate:
        mtp = MtpProposer(executor) if speculate in ("mtp", "auto") else None
        speculator = Speculator(mtp, use_ngram=speculate != "mtp", min_draft_tokens=0 if speculate == "auto" else 3)
    return build_engine(
        "fake",
        executor,
        layout,
        blocks,
        SchedulerConfig(**limits),
        enable_prefix_caching=reuse,
        disk_cache=disk,
        connectors=connectors,
        speculator=speculator,
        encoder=encoder,
    )


def flush_disk_cache(engine):
    while engine.tidy():
        pass


def metric(engine, name):
    return engine.metrics.registry.get_sample_value(name, {"model_name": "fake"})


class Client:
    """A request and its outputs, which `check` compares with what the hash gives."""

    def __init__(self, prompt, max_tokens, stop_tokens=(), salt=b"", boundaries=(), **params):
        self.updates = []
        settings = (
            SamplingParams(**params),
            max_tokens,
            0,
            frozenset(stop_tokens),
            self.updates.append,
            salt,
            boundaries,
        )
        self.request = self.sent = Request(array("i", prompt), *settings)

    @property
    def tokens(self):
        return [update.token for update in self.updates if update.token is not None]

    @property
    def finish_reason(self):
        return self.updates[-1].finish_reason if self.updates else None

    @property
    def cached_tokens(self):
        return self.updates[0].num_cached_tokens

    def check(self):
        """Every token is right, and the reply ends where it should."""
        request, states = self.request, [0]
        for token in request.prompt:
            states.append(fold(states[-1], [token]))
        if self.finish_reason != "abort":
            assert (len(self.tokens) == request.max_tokens) or self.tokens[-1] in request.stop_tokens
            scored = [(entry.token, entry.logprob) for update in self.updates for entry in update.prompt_logprobs]
            wanted = zip(request.prompt[1:], map(as_logprob, states[1:]), strict=False)
            assert scored == ([] if request.params.prompt_logprobs is None else list(wanted))
        for update in self.updates[: len(self.tokens)]:
            assert update.token == next_token(states[-1])
            assert update.logprobs is None or update.logprobs.logprob == np.array(states).sum()
            states.append(fold(states[-1], [update.token]))
        assert len(self.tokens) <= request.max_tokens and not request.stop_tokens.intersection(self.tokens[:-1])
        assert [update.finish_reason is None for update in self.updates] == [True] * (len(self.updates) - 1) + [False]


def call_of(parent_id, clients):
    """Makes them the requests of one call. Those with equal prompts hold the very same one, as `n` choices do."""
    first = clients[0].sent
    for client in clients:
        shared = (
            dict(prompt=first.prompt, images=first.images) if client.request.prompt == clients[0].request.prompt else {}
        )
        is_sent_as_it_is = client.sent is client.request
        client.sent = replace(client.sent, parent_id=parent_id, **shared)
        if is_sent_as_it_is:
            client.request = client.sent
    return clients


def drain(engine, most_steps=100_000):
    for _ in range(most_steps):
        if not engine.has_requests:
            return
        engine.step()
    raise AssertionError("the engine made no progress")


def serve(engine, *clients):
    """Runs them together, checks them, and returns the last."""
    for client in clients:
        engine.add_request(client.request)
    drain(engine)
    for client in clients:
        client.check()
    return clients[-1]


def count_every_block(engine):
    """Each block is either free, or in the radix tree, or owned by one running sequence."""
    cache, owned, idle = engine.scheduler.cache, [], 0
    block_tables = [sequence.block_table for sequence in engine.scheduler.running]
    tips = Counter(block_table.last_node for block_table in block_tables)
    nodes = list(cache.prefix_cache._roots.values())
    for node in nodes:
        nodes += node.children.values()
        assert node.ref_count == tips[node] + sum(child.ref_count > 0 for child in node.children.values())
        assert node.ref_count or node.children or node.snapshot is not None
        if node.parent:
            owned += [node.page, *(node.snapshot or ())]
            idle += (node.ref_count == 0) + len(node.snapshot or ())
    owned += [block for block_table in block_tables for block in block_table.slot + block_table.own_pages]
    owned += [
        block for each in engine.scheduler.running for held in each.snapshot_reservations.values() for block in held
    ]
    allocator = cache._allocator
    assert sorted(owned + allocator._freed) == list(range(allocator._untouched))
    assert idle == cache.prefix_cache.idle_blocks
    assert cache.num_used_blocks == len(owned) - idle <= cache.num_blocks
