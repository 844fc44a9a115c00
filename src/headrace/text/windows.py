"""Tokenises a long text in overlapping windows, with the same tokens as one call would give.

The tokenizers library takes over 100 bytes of memory for each byte of its input, so a long prompt cannot go in whole.
A cut changes only the tokens near it. So each window starts at a token boundary shortly before the previous one ends,
and the two are joined in the middle of their overlap, after checking that they have the same tokens there.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from headrace.core.errors import RequestError

WINDOW_CHARACTERS = 1 << 15
MAX_WINDOW_CHARACTERS = 1 << 17  # A window that does not agree with the next one grows, up to this size.
OVERLAP_CHARACTERS = 1 << 12


class _Window:
    """The tokens of `text[start:end]`. Positions count characters from the start of the whole text."""

    def __init__(self, backend: Any, text: str, start: int, size: int) -> None:
        self.start = start
        self.end = start + size
        # Unlike `encode`, the batch call releases the GIL.
        self._encoding = backend.encode_batch([text[start : self.end]], add_special_tokens=False)[0]
        self.ids: list[int] = self._encoding.ids

    def offsets(self, index: int) -> tuple[int, int]:
        """Returns the positions at which the token with this index starts and ends."""
        first, last = self._encoding.token_to_chars(index)
        return self.start + first, self.start + last

    def index_at(self, position: int) -> int:
        """Returns the index of the first token that starts at this position or later."""
        return bisect_left(range(len(self.ids)), position, key=lambda index: self.offsets(index)[0])

    def agrees_with(self, following: "_Window", joint: int) -> bool:
        """Returns whether both windows have the same tokens at the same positions around the joint."""
        start = joint - OVERLAP_CHARACTERS // 8
        end = joint + OVERLAP_CHARACTERS // 8
        if self._tokens_between(start, end) != following._tokens_between(start, end):
            return False
        index = self.index_at(joint)
        if index == len(self.ids):
            return True
        first, after = self._encoding.word_to_tokens(self._encoding.token_to_word(index))
        if self.offsets(first)[0] >= following.start:
            return True
        # The following window lacks the start of this word. BPE drops a byte that its vocabulary lacks, and reports
        # the rest of the word too early. In a run of one character, that shows only as a gap after the word.
        word_end = self.offsets(after)[0] if after < len(self.ids) else self.end
        return self.offsets(after - 1)[1] == word_end

    def _tokens_between(self, start: int, end: int) -> list[tuple[int, tuple[int, int]]]:
        return [(self.ids[index], self.offsets(index)) for index in range(self.index_at(start), self.index_at(end))]

    def boundary_before(self, position: int) -> int:
        """Returns where the next window should start: at the start of a word if one is near, or else of a token."""
        nearby = range(self.index_at(position - OVERLAP_CHARACTERS // 4) + 1, self.index_at(position))
        boundary = position
        for index in reversed(nearby):
            start = self.offsets(index)[0]
            if self._encoding.token_to_word(index - 1) != self._encoding.token_to_word(index):
                return start
            if self.offsets(index - 1)[1] <= start:  # Otherwise the two tokens share the bytes of one character.
                boundary = start
        return boundary


def encode_in_windows(backend: Any, text: str) -> Iterator[list[int]]:
    """Yields the text's token ids in order, without the model's BOS or EOS."""
    window = _Window(backend, text, 0, WINDOW_CHARACTERS)
    done = 0  # The tokens that start before this position have been yielded.
    while window.end < len(text):
        following = _Window(backend, text, window.boundary_before(window.end - OVERLAP_CHARACTERS), WINDOW_CHARACTERS)
        joint = window.end - OVERLAP_CHARACTERS // 2
        if window.agrees_with(following, joint):
            yield window.ids[window.index_at(done) : window.index_at(joint)]
            window = following
            done = joint
        elif window.end - window.start < MAX_WINDOW_CHARACTERS:
            window = _Window(backend, text, window.start, window.end - window.start + WINDOW_CHARACTERS)
        else:
            raise RequestError(
                f"the text has a run of about {MAX_WINDOW_CHARACTERS:,} characters that this model's tokenizer cannot "
                "split, such as one long word",
                "prompt",
            )
    yield window.ids[window.index_at(done) :]
