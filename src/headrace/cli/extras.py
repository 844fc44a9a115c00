"""Refuses a command whose extra is missing, before it imports torch, builds a kernel or starts a server."""

from importlib.util import find_spec

from headrace.core.disagg import DisaggConfig
from headrace.core.errors import LoadError
from headrace.core.options import Options

# No command needs `video`: without it, a server refuses only the requests that hold one.
_MODULES = {"agent": ("mcp", "openai", "optuna", "tomli_w"), "cluster": ("ray",), "gpu": ("triton",)}


def require(extra: str, user: str) -> None:
    if not all(map(find_spec, _MODULES[extra])):
        raise LoadError(f"{user} needs the extra `{extra}`: pip install 'headrace[{extra}]'")


def require_for(options: Options, pools: DisaggConfig | None = None) -> None:
    """What it takes to run a model with these flags. In a cluster that is joined, the kernels may run elsewhere."""
    if pools and pools.is_enabled:
        require("cluster", "--decode")
    if options.backend == "triton" and not (pools and pools.ray_address):
        require("gpu", "the triton back end")
