"""The actor that keeps a service's pools at their size. It lives for as long as any front end asks after them."""

import contextlib
import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from headrace.cluster.actor import WorkerActor, setup_process
from headrace.cluster.autoscaler import Autoscaler
from headrace.cluster.membership import ClusterConfig, Membership, RankResources, WorkerEntry, WorkerInfo
from headrace.cluster.messages import Address
from headrace.cluster.resources import needs_gpus, round_cpus_for_ray
from headrace.core.disagg import ROLES, Role, WorkerCount
from headrace.core.errors import HeadraceError, LoadError

log = logging.getLogger(__name__)

NAMESPACE = "headrace"
# Times are counted in rounds, so a machine that is suspended as a whole does not end its workers on waking.
ROUND_SECONDS = 0.25
ASKING_ROUNDS = 4  # between questions to a worker
SILENT_ROUNDS = 40  # and then a worker has stalled
DRAINED_ROUNDS = 12  # of idleness: by then every front end knows that it drains
UNPLACED_ROUNDS = 120  # and then the operator is told
HOPELESS_ROUNDS = 1200  # without a place, and then the first start fails
DESERTED_ROUNDS = 240  # without any front end
LONGEST_PAUSE_SECONDS = 60  # between failed starts
CLOSING_SECONDS = 60  # for a worker to write its disk tier


@dataclass(eq=False)
class _SupervisedWorker:
    entry: WorkerEntry
    slot: int
    actor: Any
    question: Any  # the one call that is open
    facts: WorkerInfo | None = None
    rounds: int = 0  # since that call was made
    idle_rounds: int = 0
    is_closing: bool = False


class Supervisor:
    def __init__(self, environment: Mapping[str, str], cluster_config: ClusterConfig, claim: RankResources) -> None:
        setup_process(environment, "supervisor")
        self._environment, self._charter, self._claim = environment, cluster_config, claim
        self._first_charter, self._secret = cluster_config, secrets.token_bytes(32)
        # The workers with the most ranks are placed first, while whole nodes are still free.
        roles = sorted(ROLES, key=lambda role: -cluster_config.disagg.ranks_for_role(role, cluster_config.options))
        self._sizers = {role: Autoscaler(role, cluster_config.disagg.count(role)) for role in roles}
        self._posts: list[_SupervisedWorker] = []
        self._fronts: dict[str, int] = {}  # the round in which each was last seen
        self._facts: WorkerInfo | None = None
        self._failure: str | None = None
        self._failed_starts, self._next_start = Counter[Role](), dict.fromkeys(ROLES, 0.0)
        self._serials, self._round, self._is_over = count(1), 0, False
        self._lock = threading.Lock()
        threading.Thread(target=self._supervise, name="supervisor", daemon=True).start()

    def membership(self, front: str, cluster_config: ClusterConfig) -> Membership | None:
        """None if the service has ended."""
        if cluster_config != self._first_charter:
            is_same_model = replace(cluster_config, revision=self._first_charter.revision) == self._first_charter
            difference = f"at commit {self._first_charter.revision}" if is_same_model else "with other flags"
            raise LoadError(f"a service of this name runs there {difference}; give another --served-model-name")
        with self._lock:
            self._fronts[front] = self._round
            entries = [post.entry for post in self._posts]
            return None if self._is_over else Membership(self._secret, entries, self._facts, self._failure)

    def actors(self) -> list[tuple[WorkerEntry, Any]]:
        return [(post.entry, post.actor) for post in list(self._posts) if post.facts and not post.is_closing]

    def leave(self, front: str) -> bool:
        """True for the last front end, once the workers have stopped. It then ends this actor."""
        with self._lock:
            self._fronts.pop(front, None)
            self._is_over = not self._fronts
        if self._is_over:
            self._dismiss_all()
        return self._is_over

    def _supervise(self) -> None:
        try:
            while not self._is_over:
                time.sleep(ROUND_SECONDS)
                with self._lock:
                    self._round += 1
                    self._fronts = {f: seen for f, seen in self._fronts.items() if self._round - seen < DESERTED_ROUNDS}
                    if not self._fronts and self._round > DESERTED_ROUNDS:
                        break
                    if not self._failure and not self._is_over:
                        self._go_round()
            else:
                return
            self._dismiss_all()
        except Exception:
            log.exception("The supervisor failed")  # front ends start another
        ray.kill(ray.get_runtime_context().current_actor)

    def _go_round(self) -> None:
        for post in list(self._posts):
            try:
                self._attend(post)
            except (RayError, HeadraceError) as error:
                self._remove(post, describe_error(error))
        for role, sizer in self._sizers.items():
            own = [post for post in self._posts if post.entry.role == role and post.entry.state != "draining"]
            ready = [post for post in own if post.entry.state == "ready"]
            sizer.observe([post.entry.load for post in ready], time.monotonic())
            if len(own) > sizer.target and ready:
                idlest = min(ready, key=lambda post: (post.entry.load.requests, -post.slot))
                idlest.entry = replace(idlest.entry, state="draining")
                log.info("Draining %s", idlest.entry.name)
            for _ in range(len(own), sizer.target) if time.monotonic() >= self._next_start[role] else ():
                self._place(role)
        if not self._facts and not self._failure and all(post.facts for post in self._posts):
            self._agree()

    def _place(self, role: Role) -> None:
        options, taken = self._charter.options, {post.slot for post in self._posts if post.entry.role == role}
        entry = WorkerEntry(f"{role}-{next(self._serials)}", role, self._charter.disagg.ranks_for_role(role, options))
        actor = (
            ray.remote(WorkerActor)
            .options(
                num_cpus=round_cpus_for_ray(self._claim.cpus * entry.ranks),
                num_gpus=entry.ranks if needs_gpus(options) else 0,
                max_concurrency=4,
                scheduling_strategy="SPREAD",
            )
            .remote(self._environment, entry.name)
        )
        slot = next(slot for slot in count() if slot not in taken)
        self._posts.append(_SupervisedWorker(entry, slot, actor, actor.location.remote()))  # type: ignore[attr-defined]

    def _attend(self, post: _SupervisedWorker) -> None:
        entry, post.rounds = post.entry, post.rounds + 1
        if post.question is None:
            if post.rounds >= ASKING_ROUNDS:
                post.question, post.rounds = post.actor.load.remote(), 0
            return
        if not ray.wait([post.question], timeout=0)[0]:
            patience = CLOSING_SECONDS / ROUND_SECONDS if post.is_closing else SILENT_ROUNDS
            if post.facts and post.rounds > patience:
                raise HeadraceError(f"it has not answered for {patience * ROUND_SECONDS:.0f} seconds")
            if entry.pid is None and post.rounds == UNPLACED_ROUNDS:
                log.warning("Ray has yet to find a node with room for %s", entry.name)
            if entry.pid is None and post.rounds >= HOPELESS_ROUNDS and not self._facts:
                seconds = HOPELESS_ROUNDS * ROUND_SECONDS
                raise LoadError(
                    f"no node has had room for it in {seconds:.0f} seconds; `ray status` shows what is taken"
                )
            return
        answer, post.question, post.rounds = ray.get(post.question), None, 0
        if post.is_closing:
            self._remove(post, None)
        elif entry.pid is None:
            post.entry = replace(entry, pid=answer[0], node=answer[1])
            post.question = post.actor.start.remote(self._charter, entry.role, post.slot, self._claim, self._secret)
        elif not post.facts:
            self._admit(post, *answer)
        else:
            post.entry = replace(entry, load=answer)
            is_idle = entry.state == "draining" and not answer.requests
            post.idle_rounds = (post.idle_rounds + ASKING_ROUNDS) * is_idle
            if post.idle_rounds >= DRAINED_ROUNDS:
                post.question, post.is_closing = post.actor.close.remote(), True

    def _admit(self, post: _SupervisedWorker, address: Address, facts: WorkerInfo) -> None:
        """A stream moves between workers, so all must give the same bits."""
        for known in filter(None, (self._facts, *(other.facts for other in self._posts))):
            states = {facts.state_identity, known.state_identity} - {b""}
            if facts.model_identity != known.model_identity or len(states) > 1:
                raise LoadError("its weights, formats or instruction set are not those of the other workers")
        post.facts, post.entry = facts, replace(post.entry, state="ready", address=address)
        self._failed_starts[post.entry.role] = 0
        if post.entry.role == "encode" and facts.max_image_tokens is None:
            if self._sizers["encode"].target:
                log.warning("This model takes no pictures, so there are no encode workers")
            self._sizers["encode"] = Autoscaler("encode", WorkerCount(0, 0))
            self._remove(post, None)

    def _agree(self) -> None:
        """Every worker can hold what the service accepts, and a later one must too."""
        every = [post.facts for post in self._posts if post.facts]
        decoding = [post.facts for post in self._posts if post.facts and post.entry.role == "decode"]
        length = min(facts.max_model_len for facts in every if facts.max_model_len)
        room = min((facts.max_image_tokens for facts in every if facts.max_image_tokens is not None), default=None)
        blocks = sum(facts.num_blocks for facts in every)
        self._facts = replace(decoding[0], max_model_len=length, max_image_tokens=room, num_blocks=blocks)
        self._charter = replace(
            self._charter, options=self._charter.options.model_copy(update={"max_model_len": length})
        )

    def _remove(self, post: _SupervisedWorker, cause: str | None) -> None:
        self._posts.remove(post)
        ray.kill(post.actor)
        name, role = post.entry.name, post.entry.role
        if cause and not self._facts:
            self._failure = self._failure or f"{name}: {cause}"
        elif cause:
            log.warning("Replacing %s: %s", name, cause)
            self._failed_starts[role] += not post.facts
            self._next_start[role] = time.monotonic() + min(2 ** self._failed_starts[role] - 1, LONGEST_PAUSE_SECONDS)

    def _dismiss_all(self) -> None:
        with contextlib.suppress(RayError):
            closing = [post.actor.close.remote() for post in self._posts if post.facts]
            patience = CLOSING_SECONDS if self._charter.options.cache_dir else 5
            ray.wait(closing, num_returns=len(closing), timeout=patience)
        for post in self._posts:
            ray.kill(post.actor)


def describe_error(error: Exception) -> str:
    """Without Ray's account of where it happened, if it is one of ours."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, HeadraceError):
        return str(cause)
    return "its process died" if isinstance(error, ray.exceptions.RayActorError) else str(error)
