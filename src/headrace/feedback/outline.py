"""The op calls of one step and the sizes of one rank, from a model's configuration and no weights."""

import copy
from array import array
from collections import Counter

from headrace.comm.mesh import Mesh
from headrace.core.request import Request
from headrace.core.sampling import SamplingParams
from headrace.feedback.calls import Listed, list_calls
from headrace.feedback.places import in_any_layer
from headrace.ops.batch import one_span
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference.ranks import COLLECTIVES
from headrace.scheduler.draws import Drawer
from headrace.service.defaults import GenerationDefaults
from headrace.service.loading import Loader
from headrace.weights.stores import Tally

Kind = tuple[str, str]  # an op, and its place in any layer
OF_DRAWS = (("linear", "head"), ("sample", ""))  # these run only on the rows that a token is drawn from


class Outline:
    """Of the first rank's share."""

    def __init__(self, loader: Loader) -> None:
        self.ops, self.lister = loader.ops, NativeOps(1)
        listing = copy.copy(loader)
        listing.ops = lister = self.lister  # whose recording gives every shape without a weight
        self.model, self.layout = model, _ = listing.build(tally := Tally(None), Mesh(loader.options))
        self.weight_bytes, self.calls, self.counts = tally.bytes, dict[Kind, Listed](), Counter[Kind]()
        self.collectives: list[Listed] = []
        probe = one_span(self.layout, (0,), lister.device)
        # As `bench` asks for its replies: sampled, with the model's own filters.
        params = GenerationDefaults.read(loader.folder.path).fill(SamplingParams(temperature=1.0))
        draw = Drawer(Request(array("i", [0]), params, 1, 0, frozenset(), lambda update: None)).draw()
        for each in list_calls(lister, lambda: lister.sample(lister.linear(model(probe), model.head), [(0, draw)])):
            if each.call.op in COLLECTIVES:
                self.collectives.append(each)
            else:
                self.calls.setdefault(kind := (each.call.op, in_any_layer(each.call.layer)), each)
                self.counts[kind] += 1
