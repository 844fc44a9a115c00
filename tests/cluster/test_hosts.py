"""Real models and real links, without Ray: the workers are threads of this process."""

import contextlib
from itertools import count

import httpx
import pytest

from benchmarks.hosting import serve_in_thread
from headrace import LLM, SamplingParams
from headrace.cluster.frontend import FrontEnd
from headrace.cluster.membership import ClusterConfig, Membership, WorkerEntry
from headrace.cluster.worker_host import EncoderHost, ModelHost
from headrace.core.disagg import ROLES, DisaggConfig
from headrace.core.options import Options
from headrace.feedback.servers import ServerClient
from headrace.feedback.target import Target
from headrace.feedback.trace.run import read_counters, start, stop
from headrace.feedback.trace.summary import add_summary
from headrace.feedback.trace.workers import analyze_workers
from headrace.service.memory_budget import MemoryContext
from standins import TOY
from tests.cluster.traffic import LONG, converse, logprobs_of, shown
from tests.offload.support import caching_experts
from tests.pipeline.support import ThreadWorker
from tests.support import FLOAT32, random_tokens

SECRET = b"secret"


class InProcessCluster:
    """A `ClusterClient` that runs each role's minimum of workers in this process."""

    def __init__(self, config):
        self.hosts = {}
        self.entries = []
        for role in ROLES:
            for index in range(config.disagg.count(role).minimum):
                name = f"{role}-{index}"
                host = start_host(config, role)
                self.hosts[name] = host
                self.entries.append(WorkerEntry(name, role, ranks=1, state="ready", address=host.server.address))

    def membership(self):
        return Membership(SECRET, self.entries, info=self.hosts["decode-0"].info, failure=None)

    def call_workers(self, function, *arguments):
        return {name: function(host, *arguments) for name, host in self.hosts.items() if isinstance(host, ModelHost)}

    def leave(self):
        for host in self.hosts.values():
            host.close()


def start_host(config, role):
    options = config.disagg.options_for_role(role, config.options)
    arguments = (config.model, options, MemoryContext(transfers_kv=True), SECRET, "127.0.0.1")
    if role == "encode":
        return EncoderHost(*arguments)
    return ModelHost(*arguments, load_vision_tower=config.disagg.encode.maximum == 0)


@contextlib.contextmanager
def serve_disaggregated(model, disagg, **options):
    """Yields a front end, and an HTTP client for it."""
    config = ClusterConfig(str(model), Options(threads=1, **options), DisaggConfig(**disagg))
    front = FrontEnd(config, InProcessCluster(config))
    with serve_in_thread(front) as url:
        yield front, httpx.Client(base_url=url, trust_env=False, timeout=120)


def counter_of(front, name):
    return front.metrics.registry.get_sample_value(name, {"model_name": front.metrics.model_name})


@pytest.mark.parametrize(
    ("disagg", "options"),
    [
        (dict(encode=2, prefill=2, decode=2), dict(speculate="lookup")),
        (dict(prefill=1, decode=1), dict(prefix_cache=False, speculate="mtp")),
        (dict(decode=2), {}),
    ],
    ids=["split", "without encoders or a cache", "replicas"],
)
def test_the_same_bits_as_one_process(alone, disagg, options):
    with serve_disaggregated(TOY, disagg, **options) as (front, http):
        choices, cached_tokens = converse(http)
        assert choices == alone[0]
        assert cached_tokens[1:3] == ([223, 256] if front.dispatcher.enable_prefix_caching else [0, 0])
        for host in front.cluster_client.hosts.values():
            if isinstance(host, ModelHost):
                has_vision_tower = host.service.runner.model.vision_tower is not None
                assert has_vision_tower == ("encode" not in disagg)


def test_pipelines_as_prefill_and_decode_workers(alone, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.launcher.WorkerProcess", ThreadWorker)
    disagg = dict(encode=1, prefill=1, decode=1)
    with serve_disaggregated(TOY, disagg, pipeline_parallel_size=2, speculate="mtp") as (front, http):
        choices, cached_tokens = converse(http)
        assert choices == alone[0]
        assert cached_tokens[1:3] == [223, 256]
        assert counter_of(front, "headrace:handoffs_total") >= 6


def test_workers_stream_experts_with_the_same_bits_and_report_their_reads(alone):
    with contextlib.ExitStack() as stack:
        with caching_experts(0.25):
            front, http = stack.enter_context(serve_disaggregated(TOY, dict(prefill=1, decode=1)))
        assert converse(http)[0] == alone[0]
        assert counter_of(front, "headrace:expert_read_bytes_total") > 0


def test_qwen_is_encoded_prefilled_and_decoded_apart_with_the_same_bits(qwen_moe):
    messages = shown("red", "What colour is this? " * 9)
    params = dict(max_tokens=12, temperature=0, ignore_eos=True)
    with LLM(qwen_moe) as llm:
        expected = [entry.logprob for entry in llm.chat(messages, SamplingParams(**params, logprobs=0)).logprobs]
    with serve_disaggregated(qwen_moe, dict(encode=1, prefill=1, decode=1), speculate="mtp") as (front, http):
        response = http.post("/v1/chat/completions", json=params | dict(messages=messages, logprobs=True))
        assert counter_of(front, "headrace:handoffs_total")
    (choice,) = response.json()["choices"]
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == expected


def test_structured_output_goes_on_elsewhere_when_its_engine_fails():
    body = LONG | dict(max_tokens=300, structured_outputs={"regex": "([a-z]+ ){400}"}, repetition_penalty=1.2)
    with serve_disaggregated(TOY, dict(prefill=1, decode=2), speculate="off") as (front, http):
        expected = http.post("/v1/completions", json=body).json()["choices"]
        steps = count(1)  # Both decode workers share this count, so only one of them fails.
        for host in (front.cluster_client.hosts["decode-0"], front.cluster_client.hosts["decode-1"]):

            def fail_at_step_100(host=host):
                if host.service.engine.has_requests and next(steps) == 100:
                    host.service.thread.fail("rank 1 has died")
                    host.close()

            host.service.thread.call_after_work(fail_at_step_100)
        assert http.post("/v1/completions", json=body).json()["choices"] == expected
        assert "headrace:resumed_requests_total{" + f'model_name="{TOY.name}"}} 1.0' in http.get("/metrics").text


def test_prefill_and_decode_may_differ_in_ranks(small):
    disagg = dict(prefill=1, decode=1, decode_tensor_parallel_size=1)
    body = dict(prompt=random_tokens(150), max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)
    with serve_disaggregated(small, disagg, tensor_parallel_size=2, **FLOAT32) as (front, http):
        assert [len(host.info.rank_sizes) for host in front.cluster_client.hosts.values()] == [2, 1]
        handed_off = http.post("/v1/completions", json=body).json()["choices"]
        # A request for the prompt's log-probabilities runs wholly on the decode worker's one rank.
        on_one_rank = http.post("/v1/completions", json=body | dict(echo=True)).json()["choices"]
        assert logprobs_of(handed_off) == pytest.approx(logprobs_of(on_one_rank)[-8:], abs=2e-3)
        assert counter_of(front, "headrace:handoffs_total")


def test_a_trace_covers_every_worker_and_its_sending():
    with serve_disaggregated(TOY, dict(prefill=1, decode=1)) as (_, http):
        server = ServerClient(str(http.base_url))
        start(server, 60)
        server.post("/v1/completions", LONG | dict(max_tokens=20))
        captures = stop(server)
        report = analyze_workers(captures, Target("toy"))
        add_summary(report, captures, read_counters(server), seconds=1)
    (speed,) = report.tables["speed"]
    assert speed["all_streams_per_second"] == 20 and min(speed.values()) > 0
    rows = {row["worker"]: row for row in report.tables["workers"]}
    assert rows["prefill-0"]["passes"] == 1
    assert rows["prefill-0"]["sending_seconds"] > 0
    assert rows["decode-0"]["passes"] > 1
    assert {finding.place.worker for finding in report.findings} == set(rows)
