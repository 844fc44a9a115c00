"""Faults to practise on, planted in a run's copy of the source, where a patch can mend them."""

from headrace.agent.change import Edit
from headrace.agent.skeletons import Read, read_library
from headrace.core.errors import LoadError

_TF32_MERGE = Edit(
    path="src/headrace/ranks/context_parallel.py",
    old="    return torch.baddbmm(added, kept, state)\n",
    new="    kept, state = ((x.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32) for x in (kept, state))\n"
    "    return torch.baddbmm(added, kept, state)\n",
)


def drill_edits(name: str, read: Read) -> list[Edit]:
    library = read_library()
    drills = {
        "repeated-normalisation": lambda: library["normalise-once"].removal(read).edits,
        "tf32-merge": lambda: [_TF32_MERGE],
        "untuned": lambda: [edit for each in library.values() for edit in each.untuning(read)],
    }
    if name not in drills:
        raise LoadError(f"the agent has no drill {name!r}; it has {', '.join(drills)}")
    return drills[name]()
