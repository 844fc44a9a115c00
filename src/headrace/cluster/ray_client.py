"""A front end's connection to its service's supervisor on Ray. It starts the supervisor if there is none."""

import contextlib
import logging
import secrets
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayError

from headrace.cluster import worker_calls
from headrace.cluster.actor import describe_error, not_installed_error
from headrace.cluster.membership import ClusterConfig, Membership
from headrace.cluster.nodes import measure_nodes
from headrace.cluster.resources import plan_rank_resources
from headrace.cluster.supervisor import CLOSE_TIMEOUT_SECONDS, NAMESPACE, Supervisor
from headrace.core.errors import HeadraceError, LoadError

log = logging.getLogger(__name__)

CALL_TIMEOUT_SECONDS = 120

Result = TypeVar("Result")


class RayClient:
    """A `ClusterClient`, for use inside a `ray_session`."""

    def __init__(self, name: str, cluster_config: ClusterConfig, environment: Mapping[str, str]) -> None:
        """Front ends with the same `name` find the same supervisor. It and its workers run with `environment` set."""
        self._name = name
        self._config = cluster_config
        self._environment = environment
        self._front_end_id = secrets.token_hex(8)
        self._supervisor: Any = None

    def membership(self) -> Membership | None:
        try:
            if self._supervisor is None:
                self._supervisor = self._get_or_start_supervisor()
            call = self._supervisor.membership.remote(self._front_end_id, self._config)
            membership: Membership | None = ray.get(call, timeout=CALL_TIMEOUT_SECONDS)
            if membership:
                return membership
            # This supervisor's last front end has just left, and its workers have stopped. The next call starts anew.
            ray.kill(self._supervisor)
        except RayActorError as error:
            if error.actor_init_failed:
                raise not_installed_error(error) from error
            log.warning("The supervisor has died, and its workers with it; starting them again")
        except RayError as error:
            raise LoadError(describe_error(error)) from error
        self._supervisor = None
        return None

    def call_workers(self, function: Callable[..., Result], *arguments: Any) -> dict[str, Result]:
        """Calls one worker at a time, so that workers on the same machine do not disturb each other's measurements."""
        results = {}
        for entry, process in ray.get(self._supervisor.processes.remote()):
            if entry.role == "encode":
                continue
            try:
                call = process.call(worker_calls.call_with_host, function, *arguments, in_background=True)
                results[entry.name] = call.result()
            except HeadraceError as error:
                log.warning("%s: %s", entry.name, error)
        return results

    def leave(self) -> None:
        if self._supervisor is None:
            return
        with contextlib.suppress(RayError):
            call = self._supervisor.leave.remote(self._front_end_id)
            was_last = ray.get(call, timeout=CLOSE_TIMEOUT_SECONDS + 10)
            if was_last:
                ray.kill(self._supervisor)

    def _get_or_start_supervisor(self) -> Any:
        resources = plan_rank_resources(list(measure_nodes().values()), self._config.options, self._config.disagg)
        # A detached actor outlives the front end that started it, so the other front ends can go on.
        actor_class = ray.remote(Supervisor).options(
            num_cpus=0, name=self._name, namespace=NAMESPACE, get_if_exists=True, lifetime="detached"
        )
        return actor_class.remote(self._environment, self._config, resources)
