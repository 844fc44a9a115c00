"""Tests Qwen3.5's M-RoPE, vision tower, MTP layer and chat template, and the forward passes of Qwen2 and Qwen3."""

import copy

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from headrace import LLM, LoadError, RequestError
from headrace.feedback.calls import OpCall
from headrace.feedback.check import reproducer
from headrace.feedback.check.case import OpCase
from headrace.feedback.check.run import CheckOptions, check
from headrace.feedback.target import Target
from headrace.media.video import Video
from headrace.models.qwen3_5 import processor
from headrace.models.qwen3_5.processor import VISION_END, VISION_START
from headrace.ops.native.ops import NativeOps
from headrace.ops.types import Activation
from headrace.scheduler.config import SchedulerConfig
from standins import TOY
from standins.media import video_file
from tests.models.support import TOLERANCE, error_with_pixels, errors, first_drafts, noise, prompt_of, shown
from tests.support import FLOAT32, edit_json, random_tokens, scored

IMAGES = [noise(400, 201), noise(30, 45)]  # The first takes two chunks, and the second is enlarged.
CHAT = shown("Is", IMAGES[0], "like", IMAGES[1], "or not?")
PARAMS = scored(prompt_logprobs=None)


def token_type_ids(folder, prompt, decoded):
    """Returns transformers' `mm_token_type_ids`, which are 0 for text, 1 for an image's tokens and 2 for a video's."""
    image, video = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>"])
    tokens = torch.tensor([prompt + [0] * (decoded - 1)])
    return (tokens == image) + 2 * (tokens == video)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", ["qwen", "qwen_moe", "qwen4"])
def test_images_and_the_text_after_them(request, name, backend):
    folder = request.getfixturevalue(name)
    pixels = AutoImageProcessor.from_pretrained(folder)(IMAGES, return_tensors="pt")
    first, second = (
        f"{VISION_START}{'<|image_pad|>' * (int(n) // 4)}{VISION_END}" for n in pixels.image_grid_thw.prod(1)
    )
    prompt = prompt_of(folder, f"Is{first}like{second}or not?")
    with LLM(folder, backend=backend, **FLOAT32) as llm:
        # Small steps make one of them end inside an image.
        llm._service.engine.scheduler.config = SchedulerConfig(max_num_batched_tokens=50)
        output = llm.chat(CHAT, scored())
    type_ids = token_type_ids(folder, prompt, 8)
    assert error_with_pixels(folder, output, prompt, mm_token_type_ids=type_ids, **pixels) < TOLERANCE


@pytest.mark.parametrize("name", ["qwen", "qwen4"])
def test_video(request, name):
    """Three frames make two pairs, each after its time. The n-gram embedding tells a video's tokens from an image's."""
    folder = request.getfixturevalue(name)
    data = video_file([noise(96, 64, seed) for seed in range(5)], 4)
    frames = list(Video(data, 2).frames())
    stills = AutoImageProcessor.from_pretrained(folder)([*frames, frames[-1]], return_tensors="pt")
    # The processor gives each frame twice over, as [frames, patches, colours, 2, pixels].
    pairs = stills.pixel_values.view(2, 2, -1, 3, 2, 256)[:, :, :, :, 0].permute(0, 2, 3, 1, 4).reshape(-1, 1536)
    each = f"{VISION_START}{'<|video_pad|>' * 6}{VISION_END}"
    prompt = prompt_of(folder, f"<0.2 seconds>{each}<1.0 seconds>{each}What?")
    with LLM(folder, **FLOAT32) as llm:
        output = llm.chat(shown(data, "What?"), scored())
    pixels = dict(pixel_values_videos=pairs, video_grid_thw=torch.tensor([[2, 4, 6]]))
    type_ids = token_type_ids(folder, prompt, 8)
    assert error_with_pixels(folder, output, prompt, mm_token_type_ids=type_ids, **pixels) < TOLERANCE


@settings(max_examples=60)
@given(width=st.integers(4, 700), height=st.integers(4, 700), max_pixels=st.integers(5000, 300_000))
def test_an_image_of_any_size_is_resized_as_transformers_does(width, height, max_pixels):
    resized = processor.smart_resize(noise(width, height), 32, 4096, max_pixels)
    assert (resized.height, resized.width) == smart_resize(height, width, 32, 4096, max_pixels)


def test_mrope_positions_survive_drafts_and_the_disk(qwen_moe, tmp_path):
    with LLM(qwen_moe, threads=1, prefix_cache=False, speculate="off") as llm:
        alone = llm.chat(CHAT, PARAMS)
        with pytest.raises(RequestError, match="more than 200 times the other"):
            llm.chat(shown(noise(603, 3)))
    for _ in range(2):
        with LLM(qwen_moe, threads=3, cache_dir=tmp_path, speculate="mtp") as llm:
            output = llm.chat(CHAT, PARAMS)
            assert output == alone
            encoded = llm._service.runner.encoder.encoded
    assert output.cached_tokens > len(output.prompt_token_ids) - 20 and encoded == 0


@pytest.mark.parametrize("name", ["qwen", "qwen_moe"])
@torch.no_grad()
def test_drafts_match_a_layer_made_of_transformers_modules(request, name, monkeypatch):
    folder = request.getfixturevalue(name)
    prompt = random_tokens(70)
    with LLM(folder, speculate="mtp", **FLOAT32) as llm:
        output, drafts = first_drafts(llm, prompt, monkeypatch)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    stored = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    w = {name[4:].removeprefix("layers.0."): x.float() for name, x in stored.items() if name.startswith("mtp.")}
    target = model.model.language_model
    layer = copy.deepcopy(target.layers[-1])
    experts = range(getattr(target.config, "num_experts", 0))
    if experts:
        gate, up, down = (
            torch.stack([w[f"mlp.experts.{e}.{x}_proj.weight"] for e in experts]) for x in ("gate", "up", "down")
        )
        w |= {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
    assert not layer.load_state_dict(w, strict=False).missing_keys

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + w[f"{name}.weight"], 1e-6)

    hidden = target(torch.tensor([prompt])).last_hidden_state
    tokens = prompt[1:] + output.token_ids[:1]
    for draft in drafts:
        parts = (
            norm(target.embed_tokens(torch.tensor([tokens])), "pre_fc_norm_embedding"),
            norm(hidden, "pre_fc_norm_hidden"),
        )
        x = torch.cat(parts, -1) @ w["fc.weight"].T
        last = norm(layer(x, target.rotary_emb(x, torch.arange(len(tokens))[None, None])), "norm")[:, -1:]
        logprobs = model.lm_head(last)[0, 0].log_softmax(0)
        assert max(abs(logprobs[token] - logprob) for token, logprob in draft.top) < TOLERANCE
        hidden = torch.cat([hidden, last], 1)
        tokens = [*tokens, draft.token]
    assert len(drafts) == 3


def test_a_new_question_reuses_all_up_to_the_turns_that_the_template_rewrites(qwen):
    """A new question makes the template drop the reasoning since the last one, so a snapshot must lie at its end."""
    chat = [{"role": "system", "content": "Be brief. " * 40}, {"role": "user", "content": "Add these. " * 30}]
    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    turn = [
        {"role": "assistant", "content": "", "reasoning_content": "Let me see. " * 10, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "3"},
    ]
    chats = [chat, chat + turn, chat + turn * 2, chat + turn * 2 + [{"role": "user", "content": "Again."}]]
    with LLM(qwen) as llm, LLM(qwen, prefix_cache=False) as cold:
        outputs = [llm.chat(each, PARAMS) for each in chats]
        assert outputs[3] == cold.chat(chats[3], PARAMS)
    lengths = [len(output.prompt_token_ids) for output in outputs]
    assert lengths[3] < lengths[2] and outputs[2].cached_tokens > lengths[1] - 12
    assert lengths[0] > outputs[3].cached_tokens > lengths[0] - 12


def test_check_covers_its_ops_in_four_bits(qwen_moe, tmp_path):
    target = Target(str(qwen_moe)).with_settings(dict(quantization="w4a8"))
    report = check(target, CheckOptions(("ops", "weights", "oracle", "layers"), length=256, folder=tmp_path))
    assert not report.alarms and not report.skipped
    assert {"place_tokens", "axial_angles", "sigmoid_gate"} < {row["op"] for row in report.tables["op_errors"]}
    assert [row["layer"] for row in report.tables["layer_errors"]] == [
        *(f"layers.{n}" for n in range(4)),
        "head",
        "caches",
    ]


def test_check_finds_a_back_end_that_swaps_an_images_axes_and_its_reproducer_fails_alone(qwen, tmp_path, monkeypatch):
    def place_tokens(ops, *values, right=NativeOps.place_tokens):
        return right(ops, *values)[:, [0, 2, 1, *range(3, 16)]]

    monkeypatch.setattr(NativeOps, "place_tokens", place_tokens)
    for name in (qwen, tmp_path / "place_tokens.case"):
        report = check(Target(str(name)), CheckOptions(op="place_tokens", length=256, folder=tmp_path))
        assert [finding.place.op for finding in report.alarms] == ["place_tokens"]


def test_a_reproducer_of_a_bias_loads(tmp_path):
    call = OpCall("activate", dict(x=torch.ones(1, 16), bias=torch.ones(16), activation=Activation.GELU))
    reproducer.save(OpCase(call), tmp_path / "a.case")
    assert reproducer.load(tmp_path / "a.case").call.arguments["activation"] is Activation.GELU


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(rope_parameters=dict(rope_type="proportional")), "rope_type"),
        (dict(linear_num_value_heads=3), "multiple of linear_num_key_heads"),
        (dict(linear_value_head_dim=16), "must equal linear_value_head_dim"),
        (dict(shared_expert_intermediate_size=96), "multiple of moe_intermediate_size"),
        (dict(attn_output_gate=False), "attn_output_gate"),
    ],
)
def test_what_it_cannot_run_is_refused(qwen_moe, tmp_path, change, words):
    (tmp_path / "config.json").write_bytes((qwen_moe / "config.json").read_bytes())
    (tmp_path / "tokenizer.json").write_bytes((qwen_moe / "tokenizer.json").read_bytes())
    edit_json(tmp_path / "config.json", lambda fields: fields["text_config"].update(change))
    with pytest.raises(LoadError, match=words):
        LLM(tmp_path)


@pytest.mark.parametrize("family", ["Qwen2", "Qwen3"])
def test_qwen2_and_qwen3(tmp_path, family):
    sizes = dict(vocab_size=512, hidden_size=96, intermediate_size=160, num_hidden_layers=2, head_dim=32)
    config = getattr(transformers, f"{family}Config")(**sizes, num_attention_heads=3, num_key_value_heads=1)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes((TOY / "tokenizer.json").read_bytes())
    assert errors(tmp_path, random_tokens(100), 10, **FLOAT32).max() < TOLERANCE
