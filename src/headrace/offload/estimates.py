"""Predicts how many bytes of experts a step reads from disk. Start-up and `headrace plan` both use it."""

from dataclasses import dataclass

# A trained router often repeats its recent choices. However large a cache is, about this fraction of the uses that it
# would miss by chance are hits for that reason. docs/performance.md compares this model with recorded routing.
MAX_LOCALITY = 0.66


@dataclass(frozen=True)
class ExpertReads:
    """`expert_bytes` is the size of all the routed experts that a forward pass may use."""

    expert_bytes: int
    active_fraction: float  # The fraction of them that one token uses.
    cached_fraction: float

    def decode_bytes(self, num_sequences: int = 1) -> float:
        """Returns the bytes of a step that decodes one token for each sequence."""
        used_fraction = self._used_fraction(num_sequences)
        steps_cached = self.cached_fraction / used_fraction  # The cache holds the experts of this many such steps.
        locality = MAX_LOCALITY * steps_cached / (1 + steps_cached)
        return self.expert_bytes * used_fraction * (1 - self.cached_fraction) * (1 - locality)

    def prefill_bytes(self, num_tokens: float) -> float:
        return self.expert_bytes * self._used_fraction(num_tokens) * (1 - self.cached_fraction)

    def _used_fraction(self, num_rows: float) -> float:
        return float(1 - (1 - self.active_fraction) ** num_rows)
