"""The op calls of one step and the sizes of one rank, from a model's configuration and no weights."""

import copy
from array import array
from collections import Counter

from headrace.comm.mesh import Mesh
from headrace.core.request import Request
from headrace.core.sampling import SamplingParams
from headrace.feedback.calls import ListedCall, list_calls
from headrace.feedback.places import in_any_layer
from headrace.ops.batch import single_span_batch
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference.distributed import COLLECTIVES
from headrace.scheduler.sampling_state import SamplingState
from headrace.service.defaults import GenerationDefaults
from headrace.service.loading import Loader
from headrace.weights.stores import CountingStore

OpKey = tuple[str, str]  # an op, and its place in any layer
SAMPLED_ROW_OPS = (("linear", "head"), ("sample", ""))  # these run only on the rows that a token is drawn from


class ModelOutline:
    """Of the first rank's share."""

    def __init__(self, loader: Loader) -> None:
        self.ops, self.recording_ops = loader.ops, NativeOps(1)
        listing = copy.copy(loader)
        listing.ops = lister = self.recording_ops  # whose recording gives every shape without a weight
        self.model, self.layout = model, _ = listing.build(tally := CountingStore(None), Mesh(loader.options))
        self.weight_bytes, self.calls, self.counts = tally.bytes, dict[OpKey, ListedCall](), Counter[OpKey]()
        self.collectives: list[ListedCall] = []
        probe = single_span_batch(self.layout, (0,), lister.device)
        # As `bench` asks for its replies: sampled, with the model's own filters.
        params = GenerationDefaults.read(loader.folder.path).fill(SamplingParams(temperature=1.0))
        draw = SamplingState(Request(array("i", [0]), params, 1, 0, frozenset(), lambda update: None)).metadata()
        for each in list_calls(lister, lambda: lister.sample(lister.linear(model(probe), model.lm_head), [(0, draw)])):
            if each.call.op in COLLECTIVES:
                self.collectives.append(each)
            else:
                self.calls.setdefault(kind := (each.call.op, in_any_layer(each.call.layer)), each)
                self.counts[kind] += 1
