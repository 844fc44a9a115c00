"""Lists the op calls of one step and the sizes of one rank from a model's configuration, without its weights."""

import copy
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

from headrace.comm.mesh import Mesh
from headrace.core.request import Request
from headrace.core.sampling import SamplingParams
from headrace.feedback.calls import ListedCall, OpCall, list_calls
from headrace.feedback.places import in_any_layer, layer_index_of
from headrace.ops.batch import single_span_batch
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference.distributed import COLLECTIVES
from headrace.scheduler.sampling_state import SamplingState
from headrace.service.defaults import GenerationDefaults
from headrace.service.loading import Loader
from headrace.weights.stores import CountingStore

# An op's name and its place within a decoder layer, such as ("linear", "mlp.down"). A GGUF file's types vary from layer
# to layer, and a call that differs from the first layer's has its shape after its place: "mlp.down of 256x512 Q4_K".
OpKey = tuple[str, str]
# These ops run only on the rows from which a token is sampled, and not on every row of the step.
SAMPLED_ROW_OPS = (("linear", "head"), ("sample", ""))


class StepCall(NamedTuple):
    key: OpKey
    listed: ListedCall
    layer_index: int  # The decoder layer that it belongs to or follows. A pipeline runs it in that layer's stage.


def without_shape(key: OpKey) -> OpKey:
    op, layer = key
    return op, layer.partition(" ")[0]


def counting_store(loader: Loader, uncounted_key: str | None = None) -> CountingStore:
    """Returns a store that counts the weights, and neither loads nor downloads them.

    A GGUF file's header has the types that decide the sizes. If the file is on this disk, it also shows which F32
    tensors would be kept in BF16.
    """
    if loader.folder.gguf and not loader.folder.needs_download():
        return CountingStore(loader.weight_store(), uncounted_key)
    return CountingStore(None, uncounted_key, loader.gguf_checkpoint)


class ModelOutline:
    """The shapes, op calls and weight size of the first rank's shard of a model."""

    def __init__(self, loader: Loader, threads: int = 1) -> None:
        """The size of a staged forward pass's scratch memory depends on `threads`."""
        self.ops = loader.ops
        self.config = loader.architecture.config
        # The native back end can record a forward pass without running it, which gives every shape without a weight.
        self.recording_ops = NativeOps(threads)
        self.recording_loader = copy.copy(loader)
        self.recording_loader.ops = self.recording_ops
        tally = counting_store(loader)
        self.model, self.layout = self.recording_loader.build(tally, Mesh(loader.options))
        self.weight_sizes = tally.sizes
        self.weight_bytes = tally.bytes

        self.calls: dict[OpKey, ListedCall] = {}  # The first call of each kind in a step.
        self.counts = Counter[OpKey]()  # How many calls of each kind a step makes.
        self.collectives: list[ListedCall] = []
        self.step_calls: list[StepCall] = []  # Every call but the collectives, in order.
        layer_index = 0
        for listed in self._list_step(loader):
            layer_index = min(layer_index_of(listed.call.layer) or layer_index, self.config.num_hidden_layers - 1)
            if listed.call.op in COLLECTIVES:
                self.collectives.append(listed)
            else:
                key = self._key_of(listed.call)
                self.calls.setdefault(key, listed)
                self.counts[key] += 1
                self.step_calls.append(StepCall(key, listed, layer_index))

    def with_calls(self, step_calls: Sequence[StepCall]) -> Self:
        """Returns an outline whose step makes only these calls, such as one stage's. Its sizes are unchanged."""
        part = copy.copy(self)
        part.step_calls = list(step_calls)
        part.calls = {call.key: call.listed for call in reversed(step_calls)}
        part.counts = Counter(call.key for call in step_calls)
        return part

    def _key_of(self, call: OpCall) -> OpKey:
        layer = in_any_layer(call.layer)
        first = self.calls.get((call.op, layer))
        if first and first.call.shape != call.shape and (first.call.gguf_types or call.gguf_types):
            return call.op, f"{layer} of {call.shape}"
        return call.op, layer

    def _list_step(self, loader: Loader) -> list[ListedCall]:
        """Lists the calls of a step that decodes one token: the forward pass, the LM head and the sampler."""
        ops = self.recording_ops
        batch = single_span_batch(self.layout, (0,), ops.device)
        # These are the sampling parameters of `bench`'s requests: temperature 1, with the model's own top-k and top-p.
        params = GenerationDefaults.read(loader.folder.path).fill(SamplingParams(temperature=1.0))
        request = Request(array("i", [0]), params, 1, 0, frozenset(), lambda update: None)
        sampling = SamplingState(request).metadata()

        def step() -> None:
            logits = ops.linear(self.model(batch), self.model.lm_head)
            ops.sample(logits, [(0, sampling)])

        return list_calls(ops, step)
