"""What to say to someone who gives a flag of llama-server or vLLM. docs/usage.md has the whole table."""

from collections.abc import Sequence

_ADVICE = {
    "-m --model -hf --hf-repo": "give the model as the first argument, such as a file or owner/repo:Q4_K_M",
    "-c --ctx-size": "use --max-model-len",
    "-t": "use --threads",
    "-a --alias": "use --served-model-name",
    "-np --parallel": "use --max-num-seqs",
    "-b -ub --batch-size --ubatch-size": "use --max-num-batched-tokens",
    "-ctk -ctv --cache-type-k --cache-type-v": "use --kv-cache-dtype",
    "-ngl --n-gpu-layers --gpu-layers": "use --backend triton --device cuda",
    "--cache-ram --gpu-memory-utilization": "use --memory, which covers everything",
    "--no-cache-prompt --no-enable-prefix-caching": "use --no-prefix-cache",
    "--slot-save-path": "use --cache-dir",
    "--spec-type --speculative-config": "use --speculate",
    "--chat-template-file": "use --chat-template",
    "--chat-template-kwargs": "use --default-chat-template-kwargs",
    "--temp --top-k --top-p --min-p -n --n-predict": "use --override-generation-config",
    "--cpu-moe --n-cpu-moe --cpu-offload-gb": "leave it out, since experts that do not fit move by themselves",
    "--mmproj": "leave it out, and put the mmproj file beside the model",
    "--jinja --reasoning-format --tool-call-parser --reasoning-parser --enable-auto-tool-choice": (
        "leave it out, since the formats are taken from the chat template"
    ),
    "-fa --flash-attn --metrics --enable-prefix-caching": "leave it out, since that is always on",
}
ADVICE_BY_FLAG = {flag: advice for flags, advice in _ADVICE.items() for flag in flags.split()}


def explain_unknown_flag(unknown: str, arguments: Sequence[str]) -> str | None:
    """The parser reads `-ctk` and `-hf` as several short flags, so `unknown` may be a part of what was typed."""
    for argument in arguments:
        flag = argument.partition("=")[0]
        if flag in ADVICE_BY_FLAG and unknown in (flag, flag[:2], flag.replace("-h", "-")):
            return f"{flag} is another server's flag: {ADVICE_BY_FLAG[flag]}. docs/usage.md has more of these."
    return None
