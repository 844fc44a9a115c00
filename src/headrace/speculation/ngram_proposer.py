"""Prompt lookup: where the last tokens have occurred before, guess that what followed them follows again."""

from bisect import bisect_right

from headrace.core.tokens import TOKEN_BYTES, TokenView
from headrace.speculation.estimates import AcceptanceRate, DraftToken

# A longer match is likelier to go on. Each of these lengths, and all up to the next, has its own odds.
MATCH_LENGTHS, BELIEFS = (2, 3, 5, 8, 16), (0.3, 0.45, 0.6, 0.75, 0.9)
MEMORY = 16
SEARCHED_TOKENS = 1 << 16  # the most recent, so that a step's search does not grow with the context


class NgramProposer:
    """One sequence's."""

    def __init__(self) -> None:
        self._odds = [AcceptanceRate(belief, MEMORY) for belief in BELIEFS]
        self._source = self._length = self._seen = 0  # the last match's end and length, and the tokens there were

    def guess(self, tokens: TokenView, count: int) -> list[DraftToken]:
        """`count` tokens, or none."""
        new = tokens[self._seen :] if self._length else None
        if new and new == tokens[self._source : self._source + len(new)]:
            self._source, self._length = self._source + len(new), self._length + len(new)
        else:
            self._length = 0
        self._seen = len(tokens)
        if self._length < MATCH_LENGTHS[-1]:
            self._search(tokens)
        if not self._length:
            return []
        period = len(tokens) - self._source  # a match that runs into the present repeats
        return [
            (tokens[self._source + ahead % period], self._odds[bisect_right(MATCH_LENGTHS, self._length + ahead) - 1])
            for ahead in range(count)
        ]

    def _search(self, tokens: TokenView) -> None:
        """Takes the latest occurrence of the longest ending that has one."""
        first = max(0, len(tokens) - SEARCHED_TOKENS)
        text = tokens[first:].tobytes()
        for length in MATCH_LENGTHS:
            if length <= self._length:
                continue
            ending, at = text[-length * TOKEN_BYTES :], len(text) - TOKEN_BYTES
            while (at := text.rfind(ending, 0, at)) > 0 and at % TOKEN_BYTES:
                at += len(ending) - 1
            if at < 0:
                return
            self._source, self._length = first + at // TOKEN_BYTES + length, length
