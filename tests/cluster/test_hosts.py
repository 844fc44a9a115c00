"""Real models and real links, without Ray: the workers are threads of this process."""

import contextlib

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
from headrace.feedback.trace.run import start, stop
from headrace.feedback.trace.workers import analyze_workers
from headrace.service.memory_budget import MemoryContext
from standins import TOY
from tests.cluster.traffic import LONG, converse, logprobs_of, shown
from tests.support import FLOAT32, random_tokens


class Threads:
    """A `ClusterClient`."""

    def __init__(self, cluster_config):
        self.hosts, self.entries, pools = {}, [], cluster_config.pools
        for role, number in ((each, n) for each in ROLES for n in range(pools.count(each).least)):
            own = (
                cluster_config.model,
                pools.options_for_role(role, cluster_config.options),
                MemoryContext(transfers_kv=True),
                b"s",
                "127.0.0.1",
            )
            host = EncoderHost(*own) if role == "encode" else ModelHost(*own, load_vision_tower=not pools.encode.most)
            self.hosts[name := f"{role}-{number}"] = host
            self.entries.append(WorkerEntry(name, role, 1, "ready", address=host.server.address))

    def membership(self):
        return Membership(b"s", self.entries, self.hosts["decode-0"].info, None)

    def call_workers(self, work, *arguments):
        return {name: work(host, *arguments) for name, host in self.hosts.items() if isinstance(host, ModelHost)}

    def leave(self):
        for host in self.hosts.values():
            host.close()


@contextlib.contextmanager
def split(model, pools, **options):
    cluster_config = ClusterConfig(str(model), Options(threads=1, **options), DisaggConfig(**pools))
    with serve_in_thread(front := FrontEnd(cluster_config, Threads(cluster_config))) as url:
        yield front, httpx.Client(base_url=url, trust_env=False, timeout=120)


@pytest.mark.parametrize(
    ("pools", "options"),
    [
        (dict(encode=2, prefill=2, decode=2), dict(speculate="lookup")),
        (dict(prefill=1, decode=1), dict(prefix_cache=False, speculate="mtp")),
        (dict(decode=2), {}),
    ],
    ids=["split", "without encoders or a cache", "replicas"],
)
def test_the_same_bits_as_one_process(alone, pools, options):
    with split(TOY, pools, **options) as (front, http):
        replies, cached = converse(http)
        assert replies == alone[0]
        assert cached[1:3] == ([223, 256] if front.dispatcher.reuses else [0, 0])
        has_towers = [
            host.service.runner.model.tower for host in front.cluster_client.hosts.values() if hasattr(host, "service")
        ]
        assert all(has_towers) if "encode" not in pools else not any(has_towers)


def test_qwen_is_encoded_prefilled_and_decoded_apart_with_the_same_bits(qwen_moe):
    chat, body = shown("red", "What colour is this? " * 9), dict(max_tokens=12, temperature=0, ignore_eos=True)
    with LLM(qwen_moe) as llm:
        wanted = [entry.logprob for entry in llm.chat(chat, SamplingParams(**body, logprobs=0)).logprobs]
    with split(qwen_moe, dict(encode=1, prefill=1, decode=1), speculate="mtp") as (front, http):
        (choice,) = http.post("/v1/chat/completions", json=body | dict(messages=chat, logprobs=True)).json()["choices"]
        assert front.dispatcher.metrics.registry.get_sample_value(
            "headrace:handoffs_total", {"model_name": qwen_moe.name}
        )
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == wanted


def test_a_guided_stream_goes_on_elsewhere_when_its_engine_fails(alone):
    body = LONG | dict(max_tokens=300, structured_outputs={"regex": "([a-z]+ ){400}"}, repetition_penalty=1.2)
    with split(TOY, dict(prefill=1, decode=2), speculate="off") as (front, http):
        expected, runs = http.post("/v1/completions", json=body).json()["choices"], iter(range(100))
        for host in (front.cluster_client.hosts["decode-0"], front.cluster_client.hosts["decode-1"]):

            def fail_once(host=host, after_step=host.endpoint.after_step):
                if host.service.engine.has_requests and next(runs, None) == 99:
                    host.service.thread.fail("rank 1 has died")
                    host.close()
                after_step()

            host.service.thread.after_work = fail_once
        assert http.post("/v1/completions", json=body).json()["choices"] == expected
        assert "headrace:resumed_requests_total{" + f'model_name="{TOY.name}"}} 1.0' in http.get("/metrics").text


def test_prefill_and_decode_may_differ_in_ranks(small):
    pools, prompt = dict(prefill=1, decode=1, decode_tensor_parallel_size=1), random_tokens(150)
    body = dict(prompt=prompt, max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)
    with split(small, pools, tensor_parallel_size=2, **FLOAT32) as (front, http):
        assert [len(host.facts.ranks) for host in front.cluster_client.hosts.values()] == [2, 1]
        handed = logprobs_of(http.post("/v1/completions", json=body).json()["choices"])
        whole = http.post("/v1/completions", json=body | dict(echo=True)).json()["choices"]  # all on the one rank
        assert handed == pytest.approx(logprobs_of(whole)[-8:], abs=2e-3)
        assert front.dispatcher.metrics.registry.get_sample_value("headrace:handoffs_total", {"model_name": small.name})


def test_a_trace_covers_every_worker_and_its_sending():
    with split(TOY, dict(prefill=1, decode=1)) as (_, http):
        server = ServerClient(str(http.base_url))
        start(server, 60)
        server.post("/v1/completions", LONG | dict(max_tokens=20))
        report = analyze_workers(stop(server), Target("toy"))
    rows = {row["worker"]: row for row in report.tables["workers"]}
    assert rows["prefill-0"]["passes"] == 1 and rows["prefill-0"]["sending_seconds"] > 0
    assert rows["decode-0"]["passes"] > 1 and {finding.place.worker for finding in report.findings} == set(rows)
