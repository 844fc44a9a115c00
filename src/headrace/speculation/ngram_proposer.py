"""Prompt lookup: where the last few tokens have occurred before, propose the tokens that followed them there."""

from bisect import bisect_right

from headrace.core.tokens import TOKEN_BYTES, TokenView
from headrace.speculation.estimates import AcceptanceRate, DraftToken

# A longer match is likelier to go on. Matches are grouped from each of these lengths up to the next, and each group has
# its own acceptance rate, which starts from the prior below.
NGRAM_LENGTHS = (2, 3, 5, 8, 16)
PRIOR_ACCEPTANCE_RATES = (0.3, 0.45, 0.6, 0.75, 0.9)
ACCEPTANCE_WINDOW = 16
MAX_SEARCHED_TOKENS = 1 << 16  # Only the most recent are searched, so that a step's cost does not grow with context.


class NgramProposer:
    """Follows an n-gram match through one sequence's own tokens, for prompt-lookup drafts."""

    def __init__(self) -> None:
        self._acceptance = [AcceptanceRate(prior, ACCEPTANCE_WINDOW) for prior in PRIOR_ACCEPTANCE_RATES]
        self._match_end = 0  # The position after the earlier occurrence, where the drafts are copied from.
        self._match_length = 0
        self._num_seen_tokens = 0

    def propose(self, tokens: TokenView, count: int) -> list[DraftToken]:
        """Returns `count` drafts, or none if the sequence's ending has not occurred before."""
        self._extend_match(tokens)
        if self._match_length < NGRAM_LENGTHS[-1]:
            self._search(tokens)
        if not self._match_length:
            return []
        period = len(tokens) - self._match_end  # A copy that reaches the sequence's end starts over.
        drafts = []
        for ahead in range(count):
            group = bisect_right(NGRAM_LENGTHS, self._match_length + ahead) - 1
            drafts.append(DraftToken(tokens[self._match_end + ahead % period], self._acceptance[group]))
        return drafts

    def _extend_match(self, tokens: TokenView) -> None:
        """Keeps the current match if the tokens that are new since the last call went on with it."""
        new = tokens[self._num_seen_tokens :] if self._match_length else None
        if new and new == tokens[self._match_end : self._match_end + len(new)]:
            self._match_end += len(new)
            self._match_length += len(new)
        else:
            self._match_length = 0
        self._num_seen_tokens = len(tokens)

    def _search(self, tokens: TokenView) -> None:
        """Takes the latest earlier occurrence of the longest n-gram that the sequence ends with."""
        first = max(0, len(tokens) - MAX_SEARCHED_TOKENS)
        data = tokens[first:].tobytes()
        for length in NGRAM_LENGTHS:
            if length <= self._match_length:
                continue
            ngram = data[-length * TOKEN_BYTES :]
            offset = data.rfind(ngram, 0, len(data) - TOKEN_BYTES)
            while offset > 0 and offset % TOKEN_BYTES:  # These bytes straddle tokens, so look further back.
                offset = data.rfind(ngram, 0, offset + len(ngram) - 1)
            if offset < 0:
                return
            self._match_end = first + offset // TOKEN_BYTES + length
            self._match_length = length
