"""Headrace: an inference service for GLM-5.3-Flash and other hybrid linear-attention models.

The names in `__all__` are the whole public Python interface. Submodules may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headrace.core.errors import EngineError, HeadraceError, LoadError, ParseError, RequestError
from headrace.core.plan import TokenLogprobs
from headrace.core.sampling import SamplingParams
from headrace.core.structured_outputs import StructuredOutputs
from headrace.text.conversation import ToolCall
from headrace.text.output import Output

if TYPE_CHECKING:
    from headrace.service.batch_results import BatchError
    from headrace.service.llm import LLM

__all__ = [
    "LLM",
    "BatchError",
    "EngineError",
    "HeadraceError",
    "LoadError",
    "Output",
    "ParseError",
    "RequestError",
    "SamplingParams",
    "StructuredOutputs",
    "TokenLogprobs",
    "ToolCall",
]


def __getattr__(name: str) -> Any:
    # Torch takes seconds to import, which `headrace --help` should not wait for.
    if name == "LLM":
        return import_module("headrace.service.llm").LLM
    if name == "BatchError":
        return import_module("headrace.service.batch_results").BatchError
    raise AttributeError(f"module 'headrace' has no attribute {name!r}")
