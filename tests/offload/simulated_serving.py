"""Serves models on the simulated GPU, and prints a line of JSON for each run. The arguments are the models' folders.

The first must be test_host_experts.py's Granite, for which the two memory figures are chosen.
"""

import gc
import json
import sys

import torch
from PIL import Image

from headrace import LLM
from headrace.ops import reference
from headrace.ops.memory import HUGE_PAGE
from standins.media import data_url, encode_image
from tests.offload import simulated_gpu
from tests.offload.support import least_memory
from tests.support import FLOAT32, random_tokens, scored

OPTIONS = FLOAT32 | dict(threads=1, max_model_len=320, max_num_batched_tokens=256, max_num_seqs=4)
PARAMS = scored(max_tokens=2)


def host_tensor_bytes():
    """Counts the bytes that the CPU's live tensors cover. `reserve`'s mappings count only as far as they are in use."""
    ranges = []
    for tensor in gc.get_objects():
        if type(tensor) is not torch.Tensor or tensor.untyped_storage().data_ptr() in simulated_gpu.MEMORY.sizes:
            continue
        storage = tensor.untyped_storage()
        if storage.resizable() or storage.nbytes() % HUGE_PAGE:
            ranges.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        elif tensor.nbytes < storage.nbytes():
            ranges.append((tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes))
    total = covered = 0
    for start, end in sorted(ranges):
        total += max(0, end - max(start, covered))
        covered = max(covered, end)
    return total


def require_device(op, run, x, routing, gate_up, down, limit):
    """Torch would take the CPU's indices, but a Triton kernel would not."""
    for tensor in (x, routing.experts, routing.weights, gate_up.data, down.data):
        assert isinstance(tensor, simulated_gpu.DeviceTensor)
    return run(x, routing, gate_up, down, limit)


def serve(folder, generate, expected, **figures):
    host_bytes = []

    def count_after(op, run, *arguments):
        result = run(*arguments)
        if len(result) > 1:
            host_bytes.append(host_tensor_bytes())
        return result

    gc.collect()
    simulated_gpu.MEMORY.peak = 0
    with LLM(folder, device=simulated_gpu.NAME, **OPTIONS, **figures) as llm:
        placement = llm._service.loaded.placement
        ops = llm._service.loader.ops
        with ops.host_ops.intercept(count_after, ["experts"]), ops.intercept(require_device, ["experts"]):
            actual = generate(llm)
    result = dict(
        error=max(abs(one - other) for one, other in zip(actual, expected, strict=True)),
        device_bytes=simulated_gpu.MEMORY.peak,
        host_bytes=max(host_bytes),
        is_streamed=placement.num_expert_slots is not None,
        min_upload_tokens=placement.host.min_upload_tokens,
    )
    print(json.dumps(result | figures))


def logprobs(*outputs):
    return [entry.logprob for output in outputs for entry in output.prompt_logprobs + output.logprobs]


def complete(llm):
    """The prompt's first step is long enough to send experts to the device, and its second is not."""
    return logprobs(llm.generate(random_tokens(276), PARAMS))


def chat(llm):
    image = {"url": data_url(encode_image(Image.new("RGB", (56, 56), "red"), "PNG"))}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What?"}]
    return logprobs(llm.chat([{"role": "user", "content": content}], PARAMS)) + complete(llm)


def main():
    simulated_gpu.register()
    reference.SCRATCH_BYTES_PER_ROW = 4 << 10  # The usual allowance is for real models, and would hide these weights.
    gc.freeze()
    granite, *others = sys.argv[1:]
    with LLM(granite, **OPTIONS) as llm:
        expected = complete(llm)
    del llm
    serve(granite, complete, expected, memory=12_000_000, host_memory=20_000_000)
    serve(granite, complete, expected, memory=12_000_000, host_memory=12_000_000)
    for folder in others:
        reference.SCRATCH_BYTES_PER_ROW = 512 << 10
        with LLM(folder, **OPTIONS) as llm:
            expected = chat(llm)
        with LLM(folder, backend="torch", **OPTIONS) as llm:
            memory = least_memory(llm)
        serve(folder, chat, expected, memory=memory - 1)


if __name__ == "__main__":
    main()
