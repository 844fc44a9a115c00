import math
import random
from array import array
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from headrace.core.plan import SamplingMetadata, SharedOffsets
from headrace.ops.native.ops import NativeOps
from tests.ops.support import REFERENCE, matches_reference

SETTINGS = [
    dict(temperature=0.0),
    dict(),
    dict(temperature=0.3),
    dict(top_k=5),
    dict(top_p=0.6),
    dict(top_p=0.0),
    dict(min_p=0.2),
    dict(temperature=1.5, top_k=12, top_p=0.8, min_p=0.05),
    dict(top_k=10**12),
    dict(temperature=1e-30),
]


def metadata(seed=0, position=0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, penalised=(), offsets=(), allowed=b""):
    return SamplingMetadata(
        seed, position, temperature, top_k, top_p, min_p, 1.5, array("i", penalised).tobytes(), offsets, None, allowed
    )


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_samples_the_reference_tokens(backend, settings, request):
    # The first 60 draws have every combination of row, penalties and offsets. Triton's interpreter is slow.
    count = 100 if isinstance(backend, NativeOps) or request.config.getoption("--thorough") else 60
    logits = 2 * torch.randn(4, 333)
    offsets = ((7, 5.0), (332, 4.0), (9, -math.inf))
    samples = [
        (n % 4, metadata(n - 9, n, penalised=range(n % 3 * 150), offsets=offsets[: n % 5], **settings))
        for n in range(count)
    ]
    assert backend.sample(logits, samples) == REFERENCE.sample(logits, samples)


@pytest.mark.parametrize("settings", SETTINGS[1:8], ids=str)
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_tokens_follow_the_distribution_that_transformers_gives(settings, varying):
    logits = 1.5 * torch.randn(1, 20)
    count = 20_000
    warped = logits / settings.get("temperature", 1)
    for name, warper in (("min_p", MinPLogitsWarper), ("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper)):
        if name in settings:
            warped = warper(settings[name])(None, warped)
    counts = Counter(NativeOps(2).sample(logits, [(0, metadata(**{varying: n}, **settings)) for n in range(count)]))
    for token, p in enumerate(warped.softmax(1)[0].tolist()):
        assert abs(counts[token] - count * p) <= 4.5 * math.sqrt(count * p * (1 - p)) + (p > 0)


def test_a_long_tail_of_unlikely_tokens_gets_its_share():
    logits = torch.zeros(1, 20_000)
    count = 4000
    logits[0, 0] = math.log(3 * 19_999)  # Token 0 has three quarters of the probability.
    tokens = torch.tensor(NativeOps(2).sample(logits, [(0, metadata(position=n)) for n in range(count)]))
    tenths = torch.bincount(tokens[tokens > 0] // 2000)
    assert (tenths - count / 40).abs().max() < 4.5 * math.sqrt(count / 40)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_that_is_not_finite_gives_no_token(backend, temperature):
    logits = torch.randn(4, 40)
    logits[0, 39] = math.nan
    logits[1, 3] = math.inf
    logits[2] = -math.inf
    logits[3, 17] = 1000
    samples = [(row, metadata(temperature=temperature)) for row in range(4)]
    assert backend.sample(logits, samples) == REFERENCE.sample(logits, samples) == [-1, -1, -1, 17]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_only_allowed_tokens_are_sampled(backend, temperature):
    logits = torch.randn(1, 333)
    masks = [random.Random(n).randbytes(44) if n % 3 else b"" for n in range(60)]  # An empty mask allows every token.
    samples = [(0, metadata(n, temperature=temperature, top_p=0.9, allowed=mask)) for n, mask in enumerate(masks)]
    tokens = backend.sample(logits, samples)
    assert tokens == REFERENCE.sample(logits, samples)
    assert all(mask[token // 8] >> token % 8 & 1 for token, mask in zip(tokens, masks, strict=True) if mask)


def test_greedy_ties_go_to_the_earliest(backend):
    logits = torch.zeros(1, 100)
    logits[0, [31, 32, 80]] = 1
    assert backend.sample(logits, [(0, metadata(temperature=0.0))]) == [31]


@pytest.mark.parametrize("top", [0, 20])
def test_log_probabilities(backend, top):
    logits = (10 * torch.randn(5, 1001)).round()  # Rounding creates ties.
    matches_reference(backend, lambda ops: ops.log_probabilities(logits, [4, 0, 2], [1000, 0, 77], top), 1e-6)


def test_shared_offsets_sample_the_same_tokens_as_plain_pairs(backend, monkeypatch):
    monkeypatch.setattr("headrace.ops.sampling_tables.MAX_BATCH_EDITS", 1000)
    logits = torch.randn(2, 600, generator=torch.Generator().manual_seed(0))
    table = {token: token % 7 - 3.0 for token in range(0, 500, 2)}
    own = {4: 6.0, 5: 6.0, 599: 6.0, 6: -math.inf}
    shared = SharedOffsets(array("i", table).tobytes(), array("f", table.values()).tobytes(), tuple(own.items()))
    assert dict(shared) == table | own
    tokens = backend.sample(logits, [(n % 2, metadata(n, offsets=shared)) for n in range(12)])
    pairs = tuple((table | own).items())
    assert tokens == REFERENCE.sample(logits, [(n % 2, metadata(n, offsets=pairs)) for n in range(12)])
