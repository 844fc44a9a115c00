"""--memory alone decides what stays on disk, and the instruments work on such a model."""

import logging
import re
import shutil
import time

import pytest

from headrace import LLM
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.feedback.check.run import CheckOptions, check
from headrace.feedback.target import Target
from headrace.feedback.trace.findings import analyze
from headrace.feedback.trace.recorder import ServiceRecorder
from headrace.offload.reader import DirectFile
from headrace.service.loading import Loader
from headrace.weights.folder import assets_folder
from standins import TOY
from standins.generate import SIZES, generate
from tests.offload.support import least_memory, streamed, used_bytes
from tests.support import random_tokens, scored

PROMPT = random_tokens(100)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its 128 routed experts, with the MTP layer's, take 12.8 MB. That is most of its weights."""
    text = SIZES["tiny"]["text"] | dict(n_routed_experts=32, moe_intermediate_size=256)
    size = SIZES["tiny"] | dict(layers=4, text=text)
    return generate(size, tmp_path_factory.mktemp("experts"), tokenizer_file=TOY / "tokenizer.json")


@pytest.fixture(scope="module")
def resident(model):
    """The output, and the least memory in which the whole model fits."""
    with LLM(model, max_model_len=256) as llm:
        return llm.generate(PROMPT, scored()), least_memory(llm)


def test_experts_go_to_disk_only_when_they_do_not_fit(model, resident, caplog, tmp_path):
    expected, memory = resident
    own_model = shutil.copytree(model, tmp_path / "placed")
    with LLM(own_model, max_model_len=256, memory=memory) as llm:
        assert llm._service.runner.expert_cache is None
    assert not list(assets_folder("packed").glob("placed-*"))

    slot_counts = []
    for missing_bytes in (1, 5_000_000, 10_000_000):
        caplog.clear()
        with caplog.at_level(logging.INFO), LLM(own_model, max_model_len=256, memory=memory - missing_bytes) as llm:
            assert llm.generate(PROMPT, scored()) == expected
            assert 0.99 < used_bytes(llm) / (memory - missing_bytes) <= 1
            slot_counts.append(llm._service.runner.expert_cache.slots.num_slots)
        assert f"and {slot_counts[-1]} of them" in caplog.text
        assert re.search(r"The disk gives .*B/s. Expect it to allow about [\d.,]+ tokens a second", caplog.text)
        assert "every expert would be in memory" in caplog.text
    assert 128 > slot_counts[0] > slot_counts[1] > slot_counts[2] >= 16
    assert len(list(assets_folder("packed").glob("placed-*"))) == 1


def test_too_little_memory_even_for_that_is_refused_before_anything_is_packed(model, resident, tmp_path):
    with pytest.raises(LoadError, match="does not fit: it needs at least"):
        LLM(shutil.copytree(model, tmp_path / "refused"), max_model_len=256, memory=resident[1] - 12_000_000)
    assert not list(assets_folder("packed").glob("refused-*"))


def test_a_model_that_just_fits_streams_experts_to_keep_a_useful_context(model, resident, monkeypatch):
    monkeypatch.setattr("headrace.service.placement.MIN_RESIDENT_CONTEXT", 2048)
    with LLM(model, memory=resident[1]) as llm:
        assert llm._service.runner.expert_cache
        assert llm.max_model_len >= 2048


def test_mixed_cache_formats_are_measured_with_experts_on_disk(model, tmp_path):
    formats = []
    for name, max_weight_bytes in (("on-disk", 1), ("resident", 1 << 40)):
        loader = Loader(shutil.copytree(model, tmp_path / name), Options(kv_cache_dtype="mixed"))
        loader.calibrate_cache_formats(max_weight_bytes)
        formats.append(loader.cache_formats)
    assert formats[0] == formats[1]
    assert formats[0].by_name
    assert list(assets_folder("packed").glob("on-disk-*"))


def test_check_is_clean(model, tmp_path):
    options = CheckOptions(stages=("ops", "weights", "splits"), length=256, folder=tmp_path)
    report = check(Target(str(model), Options(memory="10MB")), options)
    assert report.setup["experts"] == "read from disk"
    assert not report.findings
    assert [row["stage"] for row in report.tables["stages"]] == list(options.stages)
    assert "experts" in [row["op"] for row in report.tables["op_errors"]]


def test_trace_shows_the_wait_for_the_disk(model, monkeypatch):
    read = DirectFile.read
    with streamed(model, 0.01, speculate="off") as llm:
        monkeypatch.setattr(DirectFile, "read", lambda *arguments: (time.sleep(0.01), read(*arguments)))
        service = llm._service
        recorder = service.thread.between_steps(lambda: ServiceRecorder(service, 60)).result()
        llm.generate([1], scored(max_tokens=3))
        service.thread.between_steps(recorder.detach).result()
        num_reads = service.engine.expert_stats.queries
    report = analyze(recorder.capture(), Target(str(model)))
    waits = {row["cause"]: row["seconds"] for row in report.tables["attribution"]}
    assert waits["idle: experts from disk"] >= 0.005 * num_reads > 0  # With one slot, every read waits for the last.
    assert "experts" in [finding.kind for finding in report.findings]
