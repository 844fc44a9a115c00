"""Validates a grammar before a request may use it, by compiling it in a subprocess and then walking through it.

llguidance's own limits do not bound its memory or its stack: `multipleOf: 999983` takes hundreds of megabytes, and a
long chain of references overflows the stack, which ends the process. So a grammar is first compiled in a child process
under the kernel's limits. This file is that child's program too, so it imports nothing else of Headrace.
"""

import re
import resource
import signal
import subprocess
import sys
from collections.abc import Collection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_GRAMMAR_BYTES = 80 << 20  # The child's memory limit, which includes its interpreter.
BYTES_PER_CHARACTER = 10  # That limit rises by this much for each character of the grammar.
MAX_CPU_SECONDS = 60
MAX_STACK_BYTES = 3 << 19  # This is below the smallest stack that a thread gets by default, which is 2 MB.
VALIDATION_TOKENS = 48  # The length of the walk through a grammar.
LEXER_FUEL = 200_000  # The most work that the lexer may do for one mask.
LEXER_STATES = 40_000  # These take about 30 MB. A lexer that reaches this is replaced by a fresh one.

_ERRORS_BY_SIGNAL: dict[int, str] = {
    signal.SIGABRT: "it needs too much memory",
    signal.SIGSEGV: "its rules or references nest too deep",
    signal.SIGXCPU: "it is too complex to compile",
}


def start_matcher(
    vocabulary: LLTokenizer, grammar: str, fuel: int = LEXER_FUEL, states: int = LEXER_STATES
) -> LLMatcher:
    """Compiles a grammar, and returns a matcher at its start. Each request works on a copy of that matcher."""
    limits = LLParserLimits(
        step_lexer_fuel=fuel,
        max_items_in_row=20_000,  # The parser needs one item for each tool, and four for each optional property.
        max_lexer_states=states,
        verbose_errors=False,  # Verbose errors quote the output, which must stay out of the log.
    )
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # Some faults show only now, and the copies need not compute it again.
    return matcher


def compile_in_subprocess(grammar: str) -> str:
    """Returns the reason why a grammar is too costly to compile in this process, or an empty string if it is safe."""
    child = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, check=False)
    if -child.returncode in _ERRORS_BY_SIGNAL:
        return _ERRORS_BY_SIGNAL[-child.returncode]
    child.check_returncode()
    return ""


def walk_grammar(matcher: LLMatcher, eos_token_ids: Collection[int]) -> str:
    """Follows a fixed path through the grammar, to find errors that would otherwise fail a running request.

    Returns the error, or an empty string if there was none.
    """
    matcher = matcher.deep_copy()
    eos_bits = sum(1 << token for token in set(eos_token_ids))
    for step in range(VALIDATION_TOKENS):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little") & ~eos_bits
        if matcher.is_stopped() or not allowed:
            break
        # Take the highest allowed token below a pseudo-random point in the vocabulary, or else the highest of all.
        point = (step + 1) * 2654435761 % allowed.bit_length()
        allowed_below_point = allowed & ((1 << point) - 1)
        matcher.consume_token((allowed_below_point or allowed).bit_length() - 1)
    return matcher_error(matcher)


def matcher_error(matcher: LLMatcher) -> str:
    """Returns the matcher's error as one short line, or an empty string if it has none."""
    return " ".join(matcher.get_error().split())[:300]


def _compile_under_limits() -> None:
    grammar = sys.stdin.buffer.read().decode()
    max_bytes = MAX_GRAMMAR_BYTES + BYTES_PER_CHARACTER * len(grammar)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_STACK, (MAX_STACK_BYTES, MAX_STACK_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS + 1))
    # A vocabulary of bytes is quick to build. Its first special token stands for each of the model's.
    grammar = re.sub(r"<\[[0-9]+\]>", "<[256]>", grammar)
    start_matcher(LLTokenizer("byte"), grammar)


if __name__ == "__main__":
    _compile_under_limits()
