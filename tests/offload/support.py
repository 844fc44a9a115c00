"""Starting a model with some of its experts cached, whatever its memory."""

import contextlib
from dataclasses import replace

import pytest

from headrace import LLM
from headrace.service import starting


@contextlib.contextmanager
def caching_experts(fraction):
    """The stand-ins' experts are too small a part of their memory for --memory to choose such fractions."""
    place = starting.place

    def place_on_disk(*arguments):
        placement = place(*arguments)
        return replace(placement, num_expert_slots=max(1, round(fraction * placement.weights.num_routed_experts)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(starting, "place", place_on_disk)
        yield


def streamed(folder, fraction, **options):
    with caching_experts(fraction):
        return LLM(folder, **options)


def cache_of(llm):
    return llm._service.runner.expert_cache


def file_of(cache):
    (file,) = cache.reader.files.values()
    return file
