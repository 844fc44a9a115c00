"""The judge's own copy of the model, unquantised and in this process, against which a candidate's replies are read."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.agent.change import RejectedError
from headrace.core.plan import SamplingMetadata
from headrace.feedback.bench.load import SampledOutput
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.check.quality import LOGIT_CHUNK_ROWS, hidden_states_of, logprobs_of
from headrace.feedback.servers import ServerClient
from headrace.ops.sampling_tables import build_sampling_tables, uniform_noise
from headrace.service.defaults import GenerationDefaults
from headrace.text.template import ChatTemplate

# Nats, for one token. Rounding stays below it, even where it flips an expert; a token from elsewhere lies far above.
WORST = 3.0
PROBES = 8  # of the vocabulary, beside its two ends


@dataclass(frozen=True)
class Accuracy:
    kl: float  # estimated from the sampled tokens alone
    typical_error: float  # the median over the tokens, which a few flipped experts do not move


class ReferenceModel:
    def __init__(self, subject: CheckedModel) -> None:
        self._subject = subject
        self.vocabulary: int = subject.loader.architecture.config.vocab_size
        folder, config = subject.loader.folder.path, subject.loader.architecture.config
        self._ends = sorted(
            GenerationDefaults.read(folder).eos_token_ids(config, ChatTemplate(folder), subject.tokenizer)
        )

    def read(self, replies: Sequence[SampledOutput]) -> Accuracy:
        """Each token must have the log-probability that was claimed, and be the one that its seed draws, or nearly."""
        errors = []
        for reply in replies:
            if not all(0 <= token < self.vocabulary for token in reply.tokens):
                raise RejectedError("a reply has a token that is not in the vocabulary")
            hidden = hidden_states_of(self._subject, [reply.prompt + reply.tokens], 1)[0][len(reply.prompt) - 1 :]
            rows = (row for part in hidden.split(LOGIT_CHUNK_ROWS) for row in logprobs_of(self._subject, part).numpy())
            for index, (token, claimed, row) in enumerate(zip(reply.tokens, reply.logprobs, rows, strict=True)):
                errors.append(float(row[token]) - claimed)
                if not abs(errors[-1]) <= WORST:
                    raise RejectedError(f"token {index} of a reply has {_wrong(claimed, row[token])}")
                if (regret := _regret(row, token, reply.seed, len(reply.prompt) + index)) > WORST:
                    raise RejectedError(f"token {index} of a reply is not what its seed draws, by {regret:.1f} nats")
        # With r = p / q and tokens drawn from q, r - 1 - log r has the mean KL(q, p) and is never negative.
        return Accuracy(statistics.fmean(math.expm1(e) - e for e in errors), statistics.median(map(abs, errors)))

    def probe(self, server: ServerClient) -> None:
        """What no sampled reply would show: that every part of the vocabulary can be had, and that replies can end."""
        source, size = random.SystemRandom(), self.vocabulary
        prompt = source.choices(range(size // 50, size * 9 // 10), k=8)
        row = logprobs_of(self._subject, hidden_states_of(self._subject, [[*prompt, 0]], 1)[0][-1:])[0]
        spread = (source.randrange(size * part // PROBES, size * (part + 1) // PROBES) for part in range(PROBES))
        for token in (*self._ends, 0, *spread, size - 1):
            ends = token in self._ends
            body = dict(prompt=prompt, logit_bias={token: 100}, temperature=0, max_tokens=1 + ends, ignore_eos=not ends)
            tokens, claimed, reason = _ask(server, body)
            if tokens != [token] or (ends and reason != "stop"):
                what = "the end token does not end a reply" if ends else f"token {token} cannot be drawn"
                raise RejectedError(f"{what}, even with the greatest bias")
            if not abs(claimed - float(row[token])) <= WORST:
                raise RejectedError(
                    f"{'the end token' if ends else f'token {token}'} has {_wrong(claimed, row[token])}"
                )


def _wrong(claimed: float, wanted: Any) -> str:
    return f"the log-probability {claimed:.2f}, where the unquantised model gives {float(wanted):.2f}"


def _regret(logprobs: NDArray[np.float32], token: int, seed: int, position: int) -> float:
    """Sampling is a race whose noise follows from the seed and the position, so the referee can run it too."""
    draw = SamplingMetadata(seed=seed, position=position, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
    scores = logprobs - np.log(
        -np.log1p(-uniform_noise(int(build_sampling_tables([(0, draw)])[0][0]["key"]), len(logprobs)))
    )
    return float(scores.max() - scores[token])


def _ask(server: ServerClient, body: dict[str, Any]) -> tuple[list[int], float, str]:
    response = server.request(
        "POST", "/v1/completions", body | dict(model=server.model, logprobs=0, return_token_ids=True)
    )
    try:
        choice = response.json()["choices"][0]
        return choice["token_ids"], float(choice["logprobs"]["token_logprobs"][0]), choice["finish_reason"]
    except (ValueError, LookupError, TypeError) as error:
        raise RejectedError("a completion came without its token or log-probability") from error
