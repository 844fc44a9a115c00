"""The real engine, scheduler, cache and speculator around a model runner without tensors."""

from array import array
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from headrace.cache.disk import DiskCache
from headrace.cache.files import CacheFiles
from headrace.core.errors import StateLostError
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
    """Returns the fake model's state after it has consumed these tokens."""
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
        self.wrong_draft_interval = 3  # One draft token in this many is wrong.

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
        for byte_range in self.read(kind, blocks):
            byte_range[:] = data[: len(byte_range)]
            data = data[len(byte_range) :]

    def _entry(self, span, position):
        """Returns the block and the offset that hold the state after the token at this position."""
        return span.pages[position // PAGE_TOKENS], position % PAGE_TOKENS

    def _replayed(self, slot, position, pending):
        """Returns the slot's state, with the `pending` tokens in its replay buffer applied."""
        assert self.memory[slot[0], 0] == self.memory[slot[1], -1]
        waiting = [self.memory[slot[2], at % REPLAY_BUFFER_TOKENS] for at in range(position - pending, position)]
        return fold(int(self.memory[slot[0], 0]), waiting)

    def _state_before(self, span):
        return int(self.memory[self._entry(span, span.start - 1)]) if span.start else 0

    def _draft(self, span):
        self.memory[self._entry(span, span.start)] = state = fold(self._state_before(span), span.tokens)
        return SpanResult([next_token(state + (state // 7 % self.wrong_draft_interval == 0))])

    def _advance(self, span):
        state = self._state_before(span)
        num_committed = span.end - span.unsettled
        states = []
        assert span.unsettled <= REPLAY_BUFFER_TOKENS or not span.slot
        assert num_committed > span.start or num_committed == span.start - span.pending
        if span.slot and span.start:
            assert self._replayed(span.slot, span.start, span.pending) == state
        for at, token in enumerate(span.tokens, span.start):
            self.memory[self._entry(span, at)] = state = fold(state, [token])
            states.append(state)
            if span.slot and at >= num_committed:
                self.memory[span.slot[2], at % REPLAY_BUFFER_TOKENS] = token
        for position, blocks in [
            (num_committed, span.slot[:2]),
            *((save.position, save.blocks) for save in span.saves),
        ]:
            if position > span.start:
                self.memory[list(blocks)] = states[position - span.start - 1]
        result = SpanResult([next_token(state) for state in states[len(states) - len(span.draws) :]])
        if span.scoring:
            rows = enumerate(span.scoring.tokens, span.scoring.first_row)
            result.scored = [TokenLogprobs(token, as_logprob(states[row]), ()) for row, token in rows]
        if span.draws:  # The token depends only on the last page, so a checksum of all pages is its log-probability.
            checksum = self.memory[list(span.pages)].ravel()[: span.end - len(span.drafts)].sum()
            result.logprobs = [TokenLogprobs(0, int(checksum), ())] + [None] * len(span.drafts)
        return result


class PipelinedExecutor:
    """Keeps several batches in flight. It runs plans and block operations in order, and as late as it can."""

    max_concurrent_batches = 3

    def __init__(self, runner):
        self.runner = runner
        self.storage = self
        self.queued = []
        self.statuses = []  # What `poll` says next, after a failure.

    def submit(self, plan):
        return self._defer(lambda: self.runner.run(plan), is_plan=True)

    def submit_read(self, kind, blocks):
        return self._defer(lambda: [memoryview(b"".join(self.runner.read(kind, blocks)))])

    def copy(self, *arguments):
        self._defer(lambda: self.runner.copy(*arguments))

    def settle(self, *arguments):
        self._defer(lambda: self.runner.settle(*arguments))

    def write(self, kind, blocks, data):
        copy = memoryview(bytes(data))
        self._defer(lambda: self.runner.write(kind, blocks, copy))

    def poll(self):
        """Reads at the head of the queue go on by themselves, since a connector only looks whether they are done."""
        while self.queued and not self.statuses and not self.queued[0][1].is_plan:
            self._run_next()
        return self.statuses.pop(0) if self.statuses else "ready"

    def lose_state(self):
        self.statuses = ["state lost", "restarting"]
        self.runner.memory[:] = -1
        while self.queued:
            self.queued.pop()[1].set_exception(StateLostError())

    def run_until(self, future):
        while not future.done():
            self._run_next()

    def _run_next(self):
        work, future = self.queued.pop(0)
        future.set_result(work())

    def _defer(self, work, is_plan=False):
        future = DeferredFuture(self)
        future.is_plan = is_plan
        if self.statuses:
            future.set_exception(StateLostError())
        else:
            self.queued.append((work, future))
        return future


class DeferredFuture(Future):
    def __init__(self, executor):
        super().__init__()
        self.executor = executor

    def result(self, timeout=None):
        self.executor.run_until(self)
        return super().result()

    def exception(self, timeout=None):
        self.executor.run_until(self)
        return super().exception()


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

    def __init__(self, prompt, max_tokens, stop_tokens=(), salt=b"", message_ends=(), **params):
        self.updates = []
        self.request = Request(
            prompt=array("i", prompt),
            params=SamplingParams(**params),
            max_tokens=max_tokens,
            seed=0,
            stop_tokens=frozenset(stop_tokens),
            on_output=self.updates.append,
            cache_salt=salt,
            message_ends=message_ends,
        )
        # `check` reads `request`. A test sends `sent`, which differs from it if the prompt has image placeholders.
        self.sent = self.request

    @property
    def tokens(self):
        return [output.token for output in self.updates if output.token is not None]

    @property
    def finish_reason(self):
        return self.updates[-1].finish_reason if self.updates else None

    @property
    def cached_tokens(self):
        return self.updates[0].num_cached_tokens

    def check(self):
        """Asserts that every token is right, and that the output ends where it should."""
        request = self.request
        states = [0]
        for token in request.prompt:
            states.append(fold(states[-1], [token]))
        if self.finish_reason != "abort":
            assert (len(self.tokens) == request.max_tokens) or self.tokens[-1] in request.stop_tokens
            scored = [(entry.token, entry.logprob) for output in self.updates for entry in output.prompt_logprobs]
            wanted = zip(request.prompt[1:], map(as_logprob, states[1:]), strict=False)
            assert scored == ([] if request.params.prompt_logprobs is None else list(wanted))
        for output in self.updates[: len(self.tokens)]:
            assert output.token == next_token(states[-1])
            assert output.logprobs is None or output.logprobs.logprob == np.array(states).sum()
            states.append(fold(states[-1], [output.token]))
        assert len(self.tokens) <= request.max_tokens and not request.stop_tokens.intersection(self.tokens[:-1])
        assert [output.finish_reason is None for output in self.updates] == [True] * (len(self.updates) - 1) + [False]


def call_of(parent_id, clients):
    """Makes the clients' requests parts of one call. Equal prompts become one shared object, as with `n` choices."""
    first = clients[0].sent
    for client in clients:
        shared = {}
        if client.request.prompt == clients[0].request.prompt:
            shared = dict(prompt=first.prompt, images=first.images)
        is_sent_as_it_is = client.sent is client.request
        client.sent = replace(client.sent, parent_id=parent_id, **shared)
        if is_sent_as_it_is:
            client.request = client.sent
    return clients


def drain(engine, max_steps=100_000):
    for _ in range(max_steps):
        if not engine.has_requests:
            return
        engine.step()
    raise AssertionError("the engine made no progress")


def serve(engine, *clients):
    """Runs the clients' requests together, checks their outputs, and returns the last client."""
    for client in clients:
        engine.add_request(client.request)
    drain(engine)
    for client in clients:
        client.check()
    return clients[-1]


def count_every_block(engine):
    """Asserts that each block is either free, or in the radix tree, or owned by one running sequence."""
    cache = engine.scheduler.cache
    owned = []
    idle = 0
    block_tables = [sequence.block_table for sequence in engine.scheduler.running]
    num_tables_by_last_node = Counter(block_table.last_node for block_table in block_tables)
    nodes = list(cache.prefix_cache._roots.values())
    for node in nodes:
        nodes += node.children.values()
        assert node.ref_count == num_tables_by_last_node[node] + sum(
            child.ref_count > 0 for child in node.children.values()
        )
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
