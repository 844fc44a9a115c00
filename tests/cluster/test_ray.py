"""`headrace serve` on a real Ray. `python -m benchmarks.faults` goes on to try every fault in every phase."""

import contextlib
import os
import shutil
import signal
from functools import partial
from itertools import chain, islice

import psutil
import pytest

from benchmarks.nodes import loopback_nodes
from benchmarks.split import started, until
from headrace.core.state import PAGE_TOKENS
from standins import TOY
from tests.cluster.traffic import LONG, converse, logprobs_of


def test_two_nodes_and_two_front_ends_give_the_bits_of_one_process_though_a_worker_dies(alone):
    with loopback_nodes(2) as (address, environment):
        flags = "--encode", 1, "--prefill", 1, "--decode", 1, "--speculate", "mtp", "--api-key", "key"
        serve = partial(started, TOY, *flags, "--ray-address", address, environment=environment)
        with serve() as second:
            with serve() as first:
                workers = first.connect().workers()
                assert [worker["role"] for worker in workers] == ["encode", "prefill", "decode"]
                assert len({worker["node"] for worker in workers}) == 2
                assert first.http.get("/workers", headers={"x-api-key": "wrong"}).status_code == 401
                choices, cached_tokens = converse(first.http)
                assert choices == alone[0]
                assert cached_tokens[1:3] == [223, 256]
                assert first.metric("headrace:handoffs_total") >= 6
                assert first.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
                status = first.http.get("/status").json()
                assert status["memory"]["weights"] == 2 * first.metric("headrace:weight_bytes")
                assert status["memory"]["prefix_cache"] > 0 and len(status["workers"]) == 3
                body = {"prompt": [7] * 700, "max_tokens": 2, "timings_per_token": True}
                assert first.http.post("/v1/completions", json=body).json()["timings"]["prompt_n"] == 700
                assert [worker["pid"] for worker in second.connect().workers()] == [each["pid"] for each in workers]

            # The workers outlive the front end that started them.
            events = second.stream(LONG)
            first_events = list(islice(events, 3))
            os.kill(workers[2]["pid"], signal.SIGKILL)
            assert logprobs_of(chain(first_events, events)) == alone[1]
            assert second.metric("headrace:resumed_requests_total") == 1
            until(second.is_idle)
            pids = [worker["pid"] for worker in second.workers()]
        assert first.process.returncode == second.process.returncode == 0
        until(lambda: not any(map(psutil.pid_exists, pids)))


def test_a_private_ray_stays_on_loopback_and_ends_with_a_start_that_fails():
    descendants = set()
    addresses = set()
    with started(TOY, "--decode", 1, "--memory", "10MB") as served:
        server = psutil.Process(served.process.pid)

        def record_sockets_and_check_exit():
            with contextlib.suppress(psutil.Error):
                children = server.children(recursive=True)
                descendants.update(children)
                for child in children:
                    for connection in child.net_connections():
                        addresses.update(address.ip for address in (connection.laddr, connection.raddr) if address)
            return served.process.poll() is not None

        until(record_sockets_and_check_exit, pause=0.3)
        with pytest.raises(RuntimeError, match="error: decode-1: the model does not fit"):
            served.connect()
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    until(lambda: all(map(has_ended, descendants)))


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_load_the_front_ends_commit_and_drain_when_every_process_gets_sigterm(alone, tmp_path):
    """systemd stops a unit by signalling every process, which also covers a signal to the process group."""
    repository = tmp_path / "hub" / "models--org--toy"
    shutil.copytree(TOY, repository / "snapshots" / ("a" * 40))
    branch = repository / "refs" / "main"
    branch.parent.mkdir()
    branch.write_text("a" * 40)
    environment = os.environ | {"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": "1"}
    flags = "--decode", 1, "--cache-dir", tmp_path, "--shutdown-timeout", 100
    with started("org/toy", *flags, environment=environment) as served:
        server = psutil.Process(served.process.pid)
        until(lambda: any(child.name() == "gcs_server" for child in server.children()))
        branch.write_text("b" * 40)  # The branch moves on before any worker has loaded.
        events = served.connect().stream(LONG)
        first_events = list(islice(events, 3))
        processes = [*server.children(recursive=True), server]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        assert logprobs_of(chain(first_events, events)) == alone[1]
        assert served.process.wait(100) == 0, served.log
        assert "Routing a request again" not in served.log
    until(lambda: all(map(has_ended, processes)), seconds=10)
    assert len(list((tmp_path / "decode-0").iterdir())) > (len(LONG["prompt"]) + LONG["max_tokens"]) // PAGE_TOKENS
