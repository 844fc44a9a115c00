"""Faults for the agent to practise on. They are injected into a run's copy of the source, so a patch can fix them."""

from headrace.agent.change import Edit, ReadSource
from headrace.agent.skeletons import read_library
from headrace.core.errors import LoadError

# Rounds the inputs of context parallelism's state merge to TF32, which has 10 bits of mantissa.
_TF32_MERGE = Edit(
    path="src/headrace/ranks/context_parallel.py",
    old="    return torch.baddbmm(added, kept, state)\n",
    new="    kept, state = ((x.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32) for x in (kept, state))\n"
    "    return torch.baddbmm(added, kept, state)\n",
)


def _repeated_normalization(read: ReadSource) -> list[Edit]:
    return read_library()["normalise-once"].ablation_change(read).edits


def _tf32_merge(read: ReadSource) -> list[Edit]:
    return [_TF32_MERGE]


def _untuned(read: ReadSource) -> list[Edit]:
    return [edit for skeleton in read_library().values() for edit in skeleton.untuning_edits(read)]


DRILLS = {"repeated-normalisation": _repeated_normalization, "tf32-merge": _tf32_merge, "untuned": _untuned}


def drill_edits(name: str, read: ReadSource) -> list[Edit]:
    """Return the edits that inject the named fault."""
    if name not in DRILLS:
        raise LoadError(f"the agent has no drill {name!r}; it has {', '.join(DRILLS)}")
    return DRILLS[name](read)
