"""Refuses a command whose extra is not installed, before it imports torch, builds a kernel or starts a server."""

from importlib.util import find_spec

from headrace.core.disagg import DisaggConfig
from headrace.core.errors import LoadError
from headrace.core.options import Options

# The modules of each extra. No command needs `video`: without it, a server refuses only the requests with a video.
_MODULES = {"agent": ("mcp", "openai", "optuna", "tomli_w"), "cluster": ("ray",), "gpu": ("triton",)}


def require(extra: str, needed_by: str) -> None:
    if not all(map(find_spec, _MODULES[extra])):
        raise LoadError(f"{needed_by} needs the extra `{extra}`: pip install 'headrace[{extra}]'")


def require_for(options: Options, disagg: DisaggConfig | None = None) -> None:
    """Requires the extras that running a model with these flags needs, after checking that they go together."""
    if disagg:
        disagg.check_with(options)
        if disagg.is_enabled or disagg.ray_address:
            require("cluster", "--decode" if disagg.is_enabled else "--ray-address")
    # In an existing Ray cluster, the kernels may run on other machines.
    joins_cluster = disagg is not None and disagg.ray_address is not None
    if options.backend == "triton" and not joins_cluster:
        require("gpu", "the triton back end")
