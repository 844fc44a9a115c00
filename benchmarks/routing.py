"""Compares the prefix reuse of two prefill workers on coding agents' prompts with one large cache and round-robin.

The trace is in the Mooncake format, with a `session_id` on each line. Sessions run side by side.
"""

import argparse
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from benchmarks.hosting import serve_in_thread
from benchmarks.models import model_folder
from benchmarks.report import print_table
from headrace.cli.serving import open_service
from headrace.cluster.frontend import FrontEnd
from headrace.cluster.router import PlannedStage, RequestRouter, RoutingQuery, WorkerHandle
from headrace.core.disagg import DisaggConfig
from headrace.core.options import Options
from headrace.core.request import KVTransferParams
from headrace.feedback.bench.load import send_workload, summarize_timings
from headrace.feedback.bench.workload import Workload
from headrace.feedback.servers import connect_to
from headrace.feedback.target import Target


class RoundRobin(RequestRouter):
    """Sends prompts to each worker in turn, and never fetches a prefix from another worker's cache."""

    def __init__(self) -> None:
        self._turns = count()

    def plan_prefill(
        self, candidates: Sequence[WorkerHandle], query: RoutingQuery, num_tokens_to_send: int | None
    ) -> list[PlannedStage]:
        worker = candidates[next(self._turns) % len(candidates)]
        params = KVTransferParams(
            num_tokens_to_send=num_tokens_to_send, num_expected_cached_tokens=query.cached_lengths[worker]
        )
        return [PlannedStage(worker, params)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--model", default="mini")
    arguments = parser.parse_args()
    conversations = Workload(trace=arguments.trace).conversations()
    workload = Workload(trace=arguments.trace, concurrency=len(conversations.turns))
    one_process = {"One process": RequestRouter()}
    split = {
        "Two prefill workers, routed by cache": RequestRouter(),
        "Two prefill workers, round-robin": RoundRobin(),
    }
    rows = []
    for disagg, routers in ((DisaggConfig(), one_process), (DisaggConfig(prefill=2, decode=1), split)):
        with (
            open_service(str(model_folder(arguments.model)), Options(), disagg, (), (), None) as service,
            serve_in_thread(service) as url,
            connect_to(Target(url)) as server,
        ):
            # Each run of the workload uses new random tokens, so it finds nothing that an earlier run cached.
            for name, router in routers.items():
                if isinstance(service, FrontEnd):
                    service.dispatcher.router = router
                figures = summarize_timings(send_workload(server, workload, conversations), workload)
                rows.append([name, f"{figures['cached_share']:.1%}", f"{figures['seconds']:.0f}"])
    print_table(["", "Prompt tokens reused", "Seconds"], rows)


if __name__ == "__main__":
    main()
