"""The real engine, scheduler and cache around a worker without tensors."""

from headrace.cache.state_cache import StateCache
from headrace.core.plan import SpanResult, TokenLogprobs
from headrace.core.request import Request
from headrace.core.sampling import SamplingParams
from headrace.core.state import PAGE_TOKENS, Format, PerSequence, PerToken, StateLayout
from headrace.engine.engine import Engine
from headrace.engine.metrics import Metrics
from headrace.scheduler.scheduler import Limits, Scheduler

# A slot is two blocks.
LAYOUT = StateLayout([PerToken("keys", 1, 16, Format.INT8), PerSequence("state", 2, 64, 16, Format.INT8)])


def fold(state, tokens):
    for token in tokens:
        state = hash((state, token))
    return state


def next_token(state):
    return state % 50


class HashWorker:
    """A slot holds a hash of the tokens that it consumed and pages hold the tokens, so any mix-up is caught."""

    def __init__(self):
        self.blocks, self.plans = {}, []

    def run(self, plan):
        self.plans.append(plan)
        held = [block for span in plan.spans for block in span.slot + span.pages]
        assert len(held) == len(set(held))
        return [self._advance(span) for span in plan.spans]

    def _advance(self, span):
        state = fold(0, (self.blocks[span.pages[at // PAGE_TOKENS]][at] for at in range(span.start)))
        assert span.start == 0 or all(self.blocks[block] == {"state": state} for block in span.slot)
        states = []
        for at, token in enumerate(span.tokens, span.start):
            if at % PAGE_TOKENS == 0:
                self.blocks[span.pages[at // PAGE_TOKENS]] = {}
            self.blocks[span.pages[at // PAGE_TOKENS]][at] = token
            states.append(state := fold(state, [token]))
        self.blocks |= {block: {"state": state} for block in span.slot}
        result = SpanResult(next_token(state) if span.draw else None)
        if scoring := span.scoring:
            rows = enumerate(scoring.tokens, scoring.first_row)
            result.scored = tuple(TokenLogprobs(token, states[row], ()) for row, token in rows)
        return result


def make_engine(blocks=100, worker=None, **limits):
    scheduler = Scheduler(StateCache(LAYOUT, blocks), Limits(**limits))
    return Engine(scheduler, worker or HashWorker(), Metrics("fake", scheduler))


class Client:
    """A request, what it has heard, and what it should hear."""

    def __init__(self, prompt, max_tokens, stop_tokens=(), **params):
        self.updates = []
        self.request = Request(
            tuple(prompt), SamplingParams(**params), max_tokens, 0, frozenset(stop_tokens), self.updates.append
        )

    @property
    def tokens(self):
        return [update.token for update in self.updates if update.token is not None]

    @property
    def finish_reason(self):
        return self.updates[-1].finish_reason if self.updates else None

    def expected(self):
        tokens, state = [], fold(0, self.request.prompt)
        while len(tokens) < self.request.max_tokens and not self.request.stop_tokens.intersection(tokens):
            tokens.append(next_token(state))
            state = fold(state, tokens[-1:])
        return tokens


def drain(engine, most_steps=100_000):
    for _ in range(most_steps):
        if not engine.busy:
            return
        engine.step()
    raise AssertionError("the engine made no progress")
