"""Compares images and video with transformers, and checks that they give the same tokens under any load."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor

from headrace import LLM, EngineError, RequestError, SamplingParams
from headrace.media.video import Video
from headrace.models.glm5_next.processor import resize_and_pad
from headrace.scheduler.config import SchedulerConfig
from headrace.weights.folder import ModelFolder
from standins import TOY
from standins.media import encode_image, image_file, video_file
from tests.models.support import TOLERANCE, error_with_pixels, noise, prompt_of, shown
from tests.support import FLOAT32, edit_json, limit_pool, scored


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_images_on_tiny(tiny, backend):
    images = [noise(310, 201), noise(30, 45)]  # The first is padded and takes two chunks. The second is enlarged.
    pixels = AutoImageProcessor.from_pretrained(tiny)(images, return_tensors="pt")
    first, second = (
        f"<|begin_of_image|>{'<|image|>' * (int(n) // 4)}<|end_of_image|>" for n in pixels.image_grid_thw.prod(1)
    )
    with LLM(tiny, backend=backend, **FLOAT32) as llm:
        output = llm.chat(shown("Is", images[0], "like", images[1]), scored())
    assert error_with_pixels(tiny, output, prompt_of(tiny, f"Is{first}like{second}"), **pixels) < TOLERANCE


def test_video_on_tiny(tiny):
    """Five frames make three pairs, each an image that is followed by its time."""
    data = video_file([noise(100, 80, seed) for seed in range(9)], 4)
    frames = list(Video(data, 2).frames())
    stills = AutoImageProcessor.from_pretrained(tiny)([*frames, frames[-1]], min_image_tokens=1, return_tensors="pt")
    # The processor gives each frame twice over, as [frames, patches, colours, 2, pixels].
    pairs = stills.pixel_values.view(3, 2, -1, 3, 2, 196)[:, :, :, :, 0].permute(0, 2, 3, 1, 4).reshape(-1, 1176)
    each = f"<|begin_of_image|>{'<|image|>' * 12}<|end_of_image|>"
    content = f"<|begin_of_video|>{each}0.0 seconds{each}1.0 seconds{each}2.0 seconds<|end_of_video|>What?"
    with LLM(tiny, **FLOAT32) as llm:
        output = llm.chat(shown(data, "What?"), scored())
    grid = torch.tensor([[3, 6, 8]])
    assert (
        error_with_pixels(tiny, output, prompt_of(tiny, content), pixel_values_videos=pairs, video_grid_thw=grid)
        < TOLERANCE
    )


@settings(max_examples=60)
@given(width=st.integers(2, 700), height=st.integers(4, 700), max_tokens=st.integers(30, 300))
def test_an_image_of_any_size_is_resized_as_transformers_does(width, height, max_tokens):
    image = noise(width, height)
    theirs = AutoImageProcessor.from_pretrained(TOY).resize(
        np.asarray(image).transpose(2, 0, 1), 3, 28, 2, 16, max_tokens
    )
    assert np.array_equal(resize_and_pad(image, 28, 16, max_tokens), theirs.transpose(1, 2, 0))


@pytest.fixture(scope="module")
def small_vlm(tmp_path_factory):
    """SmolVLM's own tokenizer, template and processor, around small random weights and tiles."""
    folder = tmp_path_factory.mktemp("vlm")
    source = ModelFolder.find("HuggingFaceTB/SmolVLM-256M-Instruct").path
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    config = AutoConfig.from_pretrained(folder)
    config.text_config.update(dict(num_hidden_layers=2, hidden_size=144, intermediate_size=128))
    config.vision_config.update(dict(num_hidden_layers=2, hidden_size=64, num_attention_heads=2, image_size=128))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    edges = {"size": {"longest_edge": 300}, "max_image_size": {"longest_edge": 128}}
    edit_json(folder / "preprocessor_config.json", lambda fields: fields.update(edges))
    edit_json(folder / "processor_config.json", lambda fields: fields.update(image_seq_len=4))
    return folder


@pytest.mark.parametrize("size", [(200, 131), (41, 500)], ids=str)
def test_idefics3_in_tiles(small_vlm, size):
    image = noise(*size)
    processor = AutoProcessor.from_pretrained(small_vlm)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    inputs = processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True), images=[image], return_tensors="pt"
    )
    with LLM(small_vlm, **FLOAT32) as llm:
        output = llm.chat(shown(image, "What?"), scored())
        with pytest.raises(RequestError, match="takes no video"):
            llm.chat(shown(video_file([noise(32, 32)], 1)))
    assert (
        error_with_pixels(small_vlm, output, inputs.input_ids[0].tolist(), pixel_values=inputs.pixel_values) < TOLERANCE
    )


CHAT = shown(noise(400, 300), "What?", noise(90, 90))
PARAMS = scored(prompt_logprobs=None)


@pytest.fixture(scope="module")
def alone(tiny):
    with LLM(tiny, threads=1, prefix_cache=False, speculate="off") as llm:
        return llm.chat(CHAT, PARAMS)


def test_same_tokens_on_other_threads_in_chunks_and_from_the_disk_without_encoding(tiny, alone, tmp_path):
    with LLM(tiny, threads=3, cache_dir=tmp_path, speculate="mtp") as llm:
        llm._service.engine.scheduler.config = SchedulerConfig(max_num_batched_tokens=37)
        assert llm.chat(CHAT, PARAMS) == alone
    with LLM(tiny, cache_dir=tmp_path) as llm:
        output = llm.chat(CHAT, PARAMS)
        assert output == alone
        assert output.cached_tokens > len(output.prompt_token_ids) - 4 and llm._service.runner.encoder.encoded == 0
        other = llm.chat(shown(noise(400, 300, seed=1), "What?", noise(90, 90)), PARAMS)
        assert other.prompt_token_ids == alone.prompt_token_ids and other.logprobs != alone.logprobs


def test_embeddings_are_kept_by_content_and_evicted_when_there_is_no_room(tiny, alone):
    with LLM(tiny, prefix_cache=False) as llm:
        encoder = llm._service.runner.encoder
        llm.chat(shown("Again", encode_image(noise(90, 90), "BMP")), PARAMS)
        assert llm.chat(CHAT, PARAMS) == alone and encoder.encoded == 2
        encoder.embeddings.clear()
        encoder.embeddings.room = 170  # The first image takes 165 tokens, and the second 16.
        limit_pool(llm, tokens=256)
        assert llm.chat(CHAT, PARAMS) == alone and len(encoder.embeddings) == 1


def test_a_stream_gets_a_token_after_each_turn_of_encoding(monkeypatch):
    monkeypatch.setattr("headrace.worker.encoder.TURN_SECONDS", 0)
    with LLM(TOY, speculate="off") as llm:
        runner = llm._service.runner
        order = []
        run = runner.run
        advance = runner.encoder.advance

        def record_step(plan):
            order.append("step")
            return run(plan)

        def record_turn(images):
            if images:
                order.append("turn")
            return advance(images)

        monkeypatch.setattr(runner, "run", record_step)
        monkeypatch.setattr(runner.encoder, "advance", record_turn)
        stream = llm.stream([1], SamplingParams(ignore_eos=True))
        next(stream)
        llm.chat(shown(noise(500, 500)), PARAMS)
        stream.close()
    assert order.count("turn") > 20 and "turn turn" not in " ".join(order)


def test_a_vision_tower_that_fails_harms_only_its_request(toy_llm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(toy_llm._service.runner.model.vision_tower, "merger_mlp", None)
        with pytest.raises(EngineError, match="could not be encoded"):
            toy_llm.chat(shown(image_file("yellow"), "What colour is this?"))
    greedy = SamplingParams(temperature=0)
    assert toy_llm.chat(shown(image_file("yellow"), "What colour is this?"), greedy).text == "It is yellow."


def test_images_that_do_not_fit():
    with LLM(TOY, max_model_len=200) as llm:
        with pytest.raises(RequestError, match="maximum context length is 200"):
            llm.chat(shown(noise(500, 500)))
        llm._service.input_processor.multimodal._encoder_cache_tokens = 20
        with pytest.raises(RequestError, match="cannot use image 2 of 2: it takes 36 tokens, and --memory"):
            llm.chat(shown(noise(50, 50), noise(160, 160)))
