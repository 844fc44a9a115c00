"""The real engine, scheduler, cache and speculator around a worker without tensors."""

from array import array
from collections import Counter
from dataclasses import replace

import numpy as np

from headrace.cache.disk import DiskCache
from headrace.cache.files import CacheFiles
from headrace.cache.kv_cache_manager import KVCacheManager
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
from headrace.engine.engine import Engine
from headrace.engine.metrics import Metrics
from headrace.scheduler.scheduler import Scheduler, SchedulerConfig
from headrace.speculation.mtp_proposer import MtpProposer
from headrace.speculation.speculator import Speculator

# A block is 64 words of 8 bytes. A hybrid slot is two blocks of state and one for the ring.
PAGES, STATE = PerToken("pages", 1, 2, Format.FLOAT32), PerSequence("state", 2, 64, 2, Format.FLOAT32)
HYBRID = StateLayout([PAGES, STATE, ReplayBuffer("ring", 1, REPLAY_BUFFER_TOKENS, 2, Format.FLOAT32, STATE)])
ATTENTION_ONLY = StateLayout([PAGES])


def fold(state, tokens):
    for token in tokens:
        state = hash((int(state), int(token)))
    return state


def next_token(state):
    return state % 3  # so few that lookup often guesses right, and often wrong


def as_logprob(state):
    return -float(state % 2**24)  # Exact in float32.


class HashWorker:
    """Every kind of state is a hash of the tokens consumed, and each is checked against the others before use."""

    def __init__(self, layout, blocks):
        self.layout, self.memory, self.plans = layout, np.zeros((blocks, PAGE_TOKENS), np.int64), []
        self.blocks, self.wrong_drafts = self, 3  # one in so many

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
            self.memory[blocks[index]].view(np.uint8)[at : at + size].data for index, at, size in self.layout.runs[kind]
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
        if span.draws:  # the last page vouches for no other, so sum them all
            checksum = self.memory[list(span.pages)].ravel()[: span.end - len(span.drafts)].sum()
            result.logprobs = [TokenLogprobs(0, int(checksum), ())] + [None] * len(span.drafts)
        return result


def make_engine(blocks=100, layout=HYBRID, worker=HashWorker, reuse=False, disk=None, speculate=None, **limits):
    """`disk` is a folder and a size."""
    worker = worker(layout, blocks)
    tier = DiskCache(CacheFiles(*disk), b"fake", layout, worker) if disk else None
    scheduler = Scheduler(KVCacheManager(layout, blocks, worker, reuse, tier), SchedulerConfig(**limits))
    mtp = MtpProposer(worker) if speculate in ("mtp", "auto") else None
    speculator = speculate and Speculator(mtp, lookup=speculate != "mtp", least=0 if speculate == "auto" else 3)
    return Engine(scheduler, worker, Metrics("fake", scheduler), speculator)


def metric(engine, name):
    return engine.metrics.registry.get_sample_value(name, {"model_name": "fake"})


class Client:
    """A request, what it has heard, and what it should hear."""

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
        return self.updates[0].cached_tokens

    def check(self):
        """What it heard is right as far as it goes, and it goes as far as it should."""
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
    """Each is free, or the tree's, or one running sequence's own: exactly one of those."""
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
    allocator = cache._allocator
    assert sorted(owned + allocator._freed) == list(range(allocator._untouched))
    assert idle == cache.prefix_cache.idle_blocks
    assert cache.num_used_blocks == len(owned) - idle <= cache.num_blocks
