"""The --help of a command: its flags under headings, with the everyday ones first."""

from typing import Any

from typer.core import TyperCommand

from headrace.cli.other_flags import explain_unknown_flag
from headrace.core.options import REQUEST_OPTIONS

EVERYDAY = "Everyday flags"  # A command's own flags are here, unless they are listed below.
WORKLOAD = "Workload"
WORKERS = "Ray clusters, and prefill and decode workers"

# The headings in the order in which they are printed, each with the parameters that it lists.
GROUPS: dict[str, tuple[str, ...]] = {
    EVERYDAY: (),
    WORKLOAD: (),
    "Chat template and sampling": REQUEST_OPTIONS,
    "Weights": ("revision", "quantization", "dtype"),
    "Access and load": ("allowed_media_domains", "allowed_origins", "max_queued_requests", "shutdown_timeout"),
    "Caches": ("kv_cache_dtype", "prefix_cache", "cache_dir", "cache_dir_size"),
    "Batching and speculation": ("max_num_batched_tokens", "max_num_seqs", "speculate"),
    "Devices": ("device", "backend", "host_memory"),
    "Parallelism": ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size", "layer_split"),
    WORKERS: (),
}
_HEADING_OF = {name: heading for heading, names in GROUPS.items() for name in names}

# What to call the values of the fields that take text of a particular form. Any other is shown as its type.
METAVARS = {
    "memory": "SIZE",
    "host_memory": "SIZE",
    "cache_dir_size": "SIZE",
    "chat_template": "FILE|TEXT",
    "override_generation_config": "JSON",
    "default_chat_template_kwargs": "JSON",
    "encode": "N|N-M",
    "prefill": "N|N-M",
    "decode": "N|N-M",
}


class GroupedHelp(TyperCommand):
    """Prints plain text, because Typer's tables cut long flags short in a terminal of 80 columns."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = list(args)  # The parser empties the list.
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export the class of its errors about flags.
            explanation = explain_unknown_flag(getattr(error, "option_name", ""), typed)
            if explanation:
                ctx.fail(explanation)
            raise

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        rows: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", *GROUPS)}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row:
                rows.setdefault(_heading(parameter), []).append(row)
        for heading, listed in rows.items():
            if listed:
                with formatter.section(heading):
                    formatter.write_dl(listed, col_max=24)


def _heading(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return "Arguments"
    return getattr(parameter, "rich_help_panel", None) or _HEADING_OF.get(parameter.name, EVERYDAY)
