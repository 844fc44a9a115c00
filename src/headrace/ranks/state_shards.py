"""Between a snapshot, which has the whole model's state as one rank would hold it, and each rank's share of it."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.core.state import BlockKind, PerToken, StateLayout

Bytes = NDArray[np.uint8]


def merge_shards(kind: BlockKind, whole: StateLayout, layouts: Sequence[StateLayout], shares: Sequence[bytes]) -> Bytes:
    """Where several ranks hold the same state, the first one's counts."""
    snapshot = np.empty(whole.serialized_bytes(kind), np.uint8)
    for layout, share in reversed(list(zip(layouts, shares, strict=True))):
        data = np.frombuffer(share, np.uint8)
        for place in _places(kind, whole, layout, snapshot):
            place[...], data = data[: place.size].reshape(place.shape), data[place.size :]
    return snapshot


def extract_shard(kind: BlockKind, whole: StateLayout, layout: StateLayout, snapshot: memoryview) -> bytearray:
    return bytearray().join(
        place.tobytes() for place in _places(kind, whole, layout, np.frombuffer(snapshot, np.uint8))
    )


def _places(kind: BlockKind, whole: StateLayout, layout: StateLayout, snapshot: Bytes) -> Iterator[Bytes]:
    """Views of what this layout holds, in the order of its own bytes."""
    own = {spec.name: spec for spec in layout.stored[kind]}
    for spec in whole.stored[kind]:
        state, snapshot = np.split(snapshot, [spec.parts * spec.part_bytes])
        if isinstance(share := own.get(spec.name), PerToken):
            parts = state.reshape(spec.parts, spec.entries, -1)[share.first_part : share.first_part + share.parts]
            yield parts[:, share.stripe :: share.stripes]
        elif share:
            sections = state.reshape(share.sections, spec.parts // share.sections, -1)
            yield sections[:, share.first_part : share.first_part + share.parts // share.sections]
