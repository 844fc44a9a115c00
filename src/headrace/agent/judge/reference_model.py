"""Verifies a candidate server's outputs against an unquantised copy of the model in the judge's own process."""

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
from headrace.feedback.bench.workload import ordinary_token_ids
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.check.quality import LOGIT_CHUNK_ROWS, hidden_states_of, logprobs_of
from headrace.feedback.servers import ServerClient
from headrace.ops.sampling_tables import build_sampling_tables, uniform_noise
from headrace.service.defaults import GenerationDefaults
from headrace.text.template import ChatTemplate

# The largest error allowed in one token's log-probability, in nats. A token that the model did not compute is far
# above it. Rounding nearly always stays below it: W8A8 on the random `tiny` exceeded it once in 15,300 tokens.
MAX_TOKEN_ERROR = 3.0
NUM_PROBE_RANGES = 8  # One random token is probed in each of this many equal ranges of the vocabulary.


@dataclass(frozen=True)
class OutputAccuracy:
    errors: list[float]  # For each sampled token, the reference's log-probability less the server's.

    @property
    def kl(self) -> float:
        """The mean KL divergence from the reference, estimated from the sampled tokens alone."""
        # Each error is log r, where r = p / q for the reference p and the candidate q. For tokens sampled from q, the
        # mean of r - 1 - log r is KL(q, p), and no term is negative.
        return statistics.fmean(math.expm1(error) - error for error in self.errors)

    @property
    def median_error(self) -> float:
        """The typical error. Unlike the mean, it ignores a few tokens that were routed to other experts."""
        return statistics.median(abs(error) for error in self.errors)


class ReferenceModel:
    def __init__(self, model: CheckedModel) -> None:
        self._model = model
        folder = model.loader.folder.path
        config = model.loader.architecture.config
        self._vocab_size: int = config.vocab_size
        defaults = GenerationDefaults.read(folder)
        self._eos_token_ids = sorted(defaults.eos_token_ids(config, ChatTemplate(folder), model.tokenizer))

    def verify(self, outputs: Sequence[SampledOutput]) -> OutputAccuracy:
        """Recompute every token of the outputs, and return how close they are to the reference.

        Raises RejectedError unless each token has about the log-probability that the server claimed, and is the token
        that its seed samples or a close runner-up.
        """
        errors = []
        for output in outputs:
            if not all(0 <= token < self._vocab_size for token in output.tokens):
                raise RejectedError("a reply has a token that is not in the vocabulary")
            hidden_states = hidden_states_of(self._model, [output.prompt + output.tokens], 1)[0]
            hidden_states = hidden_states[len(output.prompt) - 1 :]  # [output tokens, hidden size]
            # The LM head runs on a few rows at a time, so that the logits of a long output never all exist at once.
            reference_rows = (
                row
                for chunk in hidden_states.split(LOGIT_CHUNK_ROWS)
                for row in logprobs_of(self._model, chunk).numpy()
            )
            per_token = zip(output.tokens, output.logprobs, reference_rows, strict=True)
            for index, (token, claimed, logprobs) in enumerate(per_token):
                reference = float(logprobs[token])
                _check_logprob(f"token {index} of a reply", claimed, reference)
                errors.append(reference - claimed)
                gap = _sampling_gap(logprobs, token, output.seed, position=len(output.prompt) + index)
                if gap > MAX_TOKEN_ERROR:
                    raise RejectedError(f"token {index} of a reply is not what its seed samples, by {gap:.1f} nats")
        return OutputAccuracy(errors)

    def probe_vocabulary(self, server: ServerClient) -> None:
        """Force tokens from all over the vocabulary with `logit_bias`, and check that an end token stops a request.

        Sampled outputs would not reveal a candidate that skips rare tokens or never stops.
        """
        rng = random.SystemRandom()
        vocab_size = self._vocab_size
        prompt = rng.choices(ordinary_token_ids(vocab_size), k=8)
        # The last token of a sequence is only a target, so a placeholder is appended to get the prompt's last row.
        hidden_states = hidden_states_of(self._model, [[*prompt, 0]], 1)[0]
        reference_logprobs = logprobs_of(self._model, hidden_states[-1:])[0]
        random_tokens = [
            rng.randrange(vocab_size * index // NUM_PROBE_RANGES, vocab_size * (index + 1) // NUM_PROBE_RANGES)
            for index in range(NUM_PROBE_RANGES)
        ]
        for token in (*self._eos_token_ids, 0, *random_tokens, vocab_size - 1):
            is_end_token = token in self._eos_token_ids
            body = dict(
                prompt=prompt,
                logit_bias={token: 100},
                temperature=0,
                max_tokens=2 if is_end_token else 1,  # A server that ignores the end token then gives two tokens.
                ignore_eos=not is_end_token,
            )
            tokens, claimed, finish_reason = _complete(server, body)
            if is_end_token and (tokens != [token] or finish_reason != "stop"):
                raise RejectedError("the end token does not end a reply, even with the greatest bias")
            if tokens != [token]:
                raise RejectedError(f"token {token} cannot be sampled, even with the greatest bias")
            name = "the end token" if is_end_token else f"token {token}"
            _check_logprob(name, claimed, float(reference_logprobs[token]))


def _check_logprob(name: str, claimed: float, reference: float) -> None:
    if not abs(claimed - reference) <= MAX_TOKEN_ERROR:  # Written with `not`, so that a NaN fails too.
        raise RejectedError(
            f"{name} has the log-probability {claimed:.2f}, where the unquantised model gives {reference:.2f}"
        )


def _sampling_gap(logprobs: NDArray[np.float32], token: int, seed: int, position: int) -> float:
    """Return the nats by which `token` loses to the token that the reference would sample, or 0 if it is that token.

    Headrace samples with the Gumbel-max trick, and the noise depends only on the seed and the position, so it can be
    reproduced here.
    """
    metadata = SamplingMetadata(seed=seed, position=position, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
    records = build_sampling_tables([(0, metadata)])[0]
    uniform = uniform_noise(int(records[0]["key"]), len(logprobs))
    scores = logprobs - np.log(-np.log1p(-uniform))
    return float(scores.max() - scores[token])


def _complete(server: ServerClient, body: dict[str, Any]) -> tuple[list[int], float, str]:
    """Return a completion's tokens, the log-probability of its first token, and its finish reason."""
    response = server.request(
        "POST", "/v1/completions", body | dict(model=server.model, logprobs=0, return_token_ids=True)
    )
    try:
        choice = response.json()["choices"][0]
        return choice["token_ids"], float(choice["logprobs"]["token_logprobs"][0]), choice["finish_reason"]
    except (ValueError, LookupError, TypeError) as error:
        raise RejectedError("a completion came without its token or log-probability") from error
