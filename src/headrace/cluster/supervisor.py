"""The Ray actor that starts, health-checks, replaces and scales a service's workers.

It lives for as long as any front end polls it.
"""

import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import ray

from headrace.cluster import worker_calls
from headrace.cluster.actor import Location, RayWorker, setup_process
from headrace.cluster.autoscaler import Autoscaler
from headrace.cluster.membership import ClusterConfig, Membership, RankResources, WorkerEntry, WorkerInfo
from headrace.cluster.resources import needs_gpus, round_cpus_for_ray
from headrace.comm.channel import Address
from headrace.core.disagg import ROLES, Role, WorkerCount
from headrace.core.errors import HeadraceError, LoadError
from headrace.core.load import SchedulerStats

log = logging.getLogger(__name__)

NAMESPACE = "headrace"
# Timeouts are counted in rounds of the supervisor's loop and not by the clock, so that a machine which was suspended as
# a whole does not kill its workers when it resumes.
ROUND_SECONDS = 0.25
HEALTH_CHECK_ROUNDS = 4  # The pause between two health checks of one worker.
HEALTH_CHECK_TIMEOUT_ROUNDS = 40  # A worker that does not answer for this long is replaced.
DRAIN_IDLE_ROUNDS = 12  # A draining worker stops after this long idle. By then every front end knows that it drains.
PLACEMENT_WARNING_ROUNDS = 120  # A warning is logged if Ray has found no node for a worker after this long.
PLACEMENT_TIMEOUT_ROUNDS = 1200  # The first start fails if Ray has found no node for a worker after this long.
FRONT_END_TIMEOUT_ROUNDS = 240  # A front end that has not polled for this long is taken to have died.
MAX_BACKOFF_SECONDS = 60  # The longest pause before a worker that failed to start is tried again.
CLOSE_TIMEOUT_SECONDS = 60  # The time that a stopping worker has to write its disk cache.
CLOSE_TIMEOUT_WITHOUT_DISK_SECONDS = 5


@dataclass(eq=False)
class _SupervisedWorker:
    """The supervisor's record of one worker. It makes one call at a time, and never blocks on it."""

    entry: WorkerEntry
    index: int  # The worker's number within its role, which names its disk cache folder.
    process: RayWorker
    pending_call: Future[Any] | None  # This is None between two calls.
    info: WorkerInfo | None = None  # This is None until the worker has loaded.
    rounds_waited: int = 0  # The rounds since the last call was made or answered.
    idle_rounds: int = 0
    is_closing: bool = False

    def begin_call(self, call: Future[Any]) -> None:
        self.pending_call = call
        self.rounds_waited = 0


class Supervisor:
    """Front ends call the public methods through Ray. A thread of its own looks after the workers."""

    def __init__(self, environment: Mapping[str, str], config: ClusterConfig, resources: RankResources) -> None:
        setup_process(environment, "supervisor")
        self._environment = environment
        self._requested_config = config
        self._worker_config = config  # This gains a fixed `max_model_len` once the first workers have loaded.
        self._resources = resources
        self._secret = secrets.token_bytes(32)
        # The workers with the most ranks are placed first, while whole nodes are still free.
        roles = sorted(ROLES, key=lambda role: -config.disagg.ranks_for_role(role, config.options))
        self._autoscalers = {role: Autoscaler(role, config.disagg.count(role)) for role in roles}
        self._workers: list[_SupervisedWorker] = []
        self._worker_numbers = count(1)
        self._last_poll_round: dict[str, int] = {}  # For each front end's id, the round in which it last polled.
        self._service_info: WorkerInfo | None = None  # This is None until the first start has succeeded.
        self._start_failure: str | None = None
        self._num_failed_starts = Counter[Role]()
        self._next_start_time = dict.fromkeys(ROLES, 0.0)
        self._round = 0
        self._has_ended = False
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="supervisor", daemon=True).start()

    def membership(self, front_end_id: str, config: ClusterConfig) -> Membership | None:
        """Notes that a front end is alive, and returns the current workers, or None if the service has ended."""
        running = self._requested_config
        if config != running:
            differs_only_in_revision = replace(config, revision=running.revision) == running
            difference = f"at commit {running.revision}" if differs_only_in_revision else "with other flags"
            raise LoadError(f"a service of this name runs there {difference}; give another --served-model-name")
        with self._lock:
            self._last_poll_round[front_end_id] = self._round
            if self._has_ended:
                return None
            entries = [worker.entry for worker in self._workers]
            return Membership(self._secret, entries, info=self._service_info, failure=self._start_failure)

    def processes(self) -> list[tuple[WorkerEntry, RayWorker]]:
        """Returns the entry and the process of each worker that has loaded and is not closing."""
        return [(each.entry, each.process) for each in list(self._workers) if each.info and not each.is_closing]

    def leave(self, front_end_id: str) -> bool:
        """Forgets a front end. If it was the last, this stops the workers and returns True, and it kills this actor."""
        with self._lock:
            self._last_poll_round.pop(front_end_id, None)
            self._has_ended = not self._last_poll_round
        if self._has_ended:
            self._stop_all_workers()
        return self._has_ended

    def _run(self) -> None:
        try:
            is_abandoned = False
            while not is_abandoned:
                if self._has_ended:
                    return  # The last front end has called `leave`, which does the rest.
                time.sleep(ROUND_SECONDS)
                with self._lock:
                    self._round += 1
                    self._forget_dead_front_ends()
                    is_abandoned = not self._last_poll_round and self._round > FRONT_END_TIMEOUT_ROUNDS
                    if not is_abandoned and not self._start_failure and not self._has_ended:
                        self._run_round()
            self._stop_all_workers()
        except Exception:
            log.exception("The supervisor failed")  # The front ends will start another.
        ray.kill(ray.get_runtime_context().current_actor)

    def _forget_dead_front_ends(self) -> None:
        for front_end_id, last_round in list(self._last_poll_round.items()):
            if self._round - last_round >= FRONT_END_TIMEOUT_ROUNDS:
                del self._last_poll_round[front_end_id]

    def _run_round(self) -> None:
        for worker in list(self._workers):
            try:
                self._poll(worker)
            except HeadraceError as error:
                self._remove(worker, cause=str(error))
        for role in self._autoscalers:
            self._scale(role)
        is_first_start = not self._service_info and not self._start_failure
        if is_first_start and all(worker.info for worker in self._workers):
            self._finish_first_start()

    def _scale(self, role: Role) -> None:
        """Starts or drains workers, to bring one role to its autoscaler's target."""
        autoscaler = self._autoscalers[role]
        active = [worker for worker in self._workers if worker.entry.role == role and worker.entry.state != "draining"]
        ready = [worker for worker in active if worker.entry.state == "ready"]
        autoscaler.observe([worker.entry.load for worker in ready], time.monotonic())
        if len(active) > autoscaler.target and ready:
            idlest = min(ready, key=lambda worker: (worker.entry.load.requests, -worker.index))
            idlest.entry = replace(idlest.entry, state="draining")
            log.info("Draining %s", idlest.entry.name)
        if time.monotonic() >= self._next_start_time[role]:
            for _ in range(autoscaler.target - len(active)):
                self._create_worker(role)

    def _create_worker(self, role: Role) -> None:
        options = self._worker_config.options
        name = f"{role}-{next(self._worker_numbers)}"
        num_ranks = self._worker_config.disagg.ranks_for_role(role, options)
        # The ranks of a pipeline are in its stages, which it places itself.
        num_own_ranks = num_ranks if self._worker_config.disagg.stages_for_role(role, options) == 1 else 0
        process = RayWorker(
            name,
            self._environment,
            num_cpus=round_cpus_for_ray(self._resources.cpus * num_own_ranks),
            num_gpus=num_own_ranks if needs_gpus(options) else 0,
            scheduling_strategy="SPREAD",
        )
        used_indices = {worker.index for worker in self._workers if worker.entry.role == role}
        index = next(index for index in count() if index not in used_indices)
        entry = WorkerEntry(name, role, num_ranks)
        self._workers.append(_SupervisedWorker(entry, index, process, pending_call=process.locate()))

    def _poll(self, worker: _SupervisedWorker) -> None:
        """Moves a worker through its calls: `locate`, `start`, then `load` over and over, and at last `close`."""
        worker.rounds_waited += 1
        if worker.pending_call is None:
            if worker.rounds_waited >= HEALTH_CHECK_ROUNDS:
                worker.begin_call(worker.process.call(worker_calls.load))
            return
        if not worker.pending_call.done():
            self._check_timeouts(worker)
            return

        result = worker.pending_call.result()
        worker.pending_call = None
        worker.rounds_waited = 0
        if worker.is_closing:
            self._remove(worker, cause=None)
        elif worker.entry.pid is None:
            self._on_placed(worker, result)
        elif not worker.info:
            self._on_loaded(worker, *result)
        else:
            self._on_health_check(worker, result)

    def _check_timeouts(self, worker: _SupervisedWorker) -> None:
        """Raises if a worker's call has taken too long. Loading the model has no time limit."""
        timeout_rounds = CLOSE_TIMEOUT_SECONDS / ROUND_SECONDS if worker.is_closing else HEALTH_CHECK_TIMEOUT_ROUNDS
        if worker.info and worker.rounds_waited > timeout_rounds:
            raise HeadraceError(f"it has not answered for {timeout_rounds * ROUND_SECONDS:.0f} seconds")
        if worker.entry.pid is not None:
            return
        if worker.rounds_waited == PLACEMENT_WARNING_ROUNDS:
            log.warning("Ray has yet to find a node with room for %s", worker.entry.name)
        if worker.rounds_waited >= PLACEMENT_TIMEOUT_ROUNDS and not self._service_info:
            seconds = PLACEMENT_TIMEOUT_ROUNDS * ROUND_SECONDS
            raise LoadError(f"no node has had room for it in {seconds:.0f} seconds; `ray status` shows what is taken")

    def _on_placed(self, worker: _SupervisedWorker, location: Location) -> None:
        worker.entry = replace(worker.entry, pid=location.pid, node=location.node)
        setup = worker_calls.WorkerSetup(
            config=self._worker_config,
            role=worker.entry.role,
            index=worker.index,
            resources=self._resources,
            secret=self._secret,
            host=location.host,
            ray_address=ray.get_runtime_context().gcs_address,
            environment=dict(self._environment),
        )
        worker.begin_call(worker.process.call(worker_calls.start, setup))

    def _on_loaded(self, worker: _SupervisedWorker, address: Address, info: WorkerInfo) -> None:
        self._check_same_model(info)
        role = worker.entry.role
        worker.info = info
        worker.entry = replace(worker.entry, state="ready", address=address)
        self._num_failed_starts[role] = 0
        if role == "encode" and info.max_image_tokens is None:
            if self._autoscalers["encode"].target:
                log.warning("This model takes no images, so there are no encode workers")
            self._autoscalers["encode"] = Autoscaler("encode", WorkerCount(0, 0))
            self._remove(worker, cause=None)

    def _check_same_model(self, info: WorkerInfo) -> None:
        """Refuses a worker that would compute other bits than the rest, because requests move between workers."""
        for other in (self._service_info, *(worker.info for worker in self._workers)):
            if other is None:
                continue
            state_identities = {info.state_identity, other.state_identity} - {b""}  # An encode worker's is empty.
            if info.model_identity != other.model_identity or len(state_identities) > 1:
                raise LoadError("its weights, formats or instruction set are not those of the other workers")

    def _on_health_check(self, worker: _SupervisedWorker, load: SchedulerStats) -> None:
        worker.entry = replace(worker.entry, load=load)
        if worker.entry.state == "draining" and not load.requests:
            worker.idle_rounds += HEALTH_CHECK_ROUNDS
        else:
            worker.idle_rounds = 0
        if worker.idle_rounds >= DRAIN_IDLE_ROUNDS:
            worker.is_closing = True
            worker.begin_call(worker.process.call(worker_calls.close))

    def _finish_first_start(self) -> None:
        """Sets the service's limits to what every worker can hold. Later workers must hold the same context length."""
        infos = [worker.info for worker in self._workers if worker.info]
        decode_info = next(worker.info for worker in self._workers if worker.info and worker.entry.role == "decode")
        max_model_len = min(info.max_model_len for info in infos if info.max_model_len)
        image_limits = [info.max_image_tokens for info in infos if info.max_image_tokens is not None]
        self._service_info = replace(
            decode_info,
            max_model_len=max_model_len,
            max_image_tokens=min(image_limits, default=None),
            num_blocks=sum(info.num_blocks for info in infos),
        )
        options = self._worker_config.options.model_copy(update={"max_model_len": max_model_len})
        self._worker_config = replace(self._worker_config, options=options)

    def _remove(self, worker: _SupervisedWorker, cause: str | None) -> None:
        """Kills a worker. `cause` says why it failed, and is None if it was stopped on purpose."""
        self._workers.remove(worker)
        worker.process.kill()
        if not cause:
            return
        if not self._service_info:
            self._start_failure = self._start_failure or f"{worker.entry.name}: {cause}"
            return
        log.warning("Replacing %s: %s", worker.entry.name, cause)
        role = worker.entry.role
        if not worker.info:
            self._num_failed_starts[role] += 1
        backoff_seconds = min(2 ** self._num_failed_starts[role] - 1, MAX_BACKOFF_SECONDS)
        self._next_start_time[role] = time.monotonic() + backoff_seconds

    def _stop_all_workers(self) -> None:
        has_disk_cache = self._worker_config.options.cache_dir is not None
        timeout = CLOSE_TIMEOUT_SECONDS if has_disk_cache else CLOSE_TIMEOUT_WITHOUT_DISK_SECONDS
        wait([worker.process.call(worker_calls.close) for worker in self._workers if worker.info], timeout)
        for worker in self._workers:
            worker.process.kill()
