"""The Ray actor that puts a worker process on a node. Ray places it, and the process is an ordinary child of it."""

import logging
import os
import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayTaskError

from headrace.comm.worker_process import WorkerProcess
from headrace.core.errors import HeadraceError, LoadError, WorkerDiedError

MAX_CONCURRENT_CALLS = 8

Result = TypeVar("Result")


@dataclass(frozen=True)
class Location:
    pid: int
    node: str  # Ray's id of the node.
    host: str


def setup_process(environment: Mapping[str, str], name: str) -> None:
    """Sets up the environment and logging of a process that Ray has started. Ray forwards its log to the front end."""
    os.environ.update(environment)
    logging.basicConfig(format=f"{name}: %(message)s", level=logging.WARNING)
    logging.getLogger("headrace").setLevel(logging.INFO)


class WorkerActor:
    """Only the calls that start, check and stop a worker come through Ray. Requests and tensors use its own links."""

    def __init__(self, environment: Mapping[str, str], name: str) -> None:
        setup_process(environment, name)
        self._process = WorkerProcess(name)

    def location(self) -> Location:
        return Location(self._process.pid, ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())

    def call(self, pickled_call: bytes, in_background: bool) -> bytes:
        """It leaves the call and its result pickled, so that this process need not import torch to pass them on."""
        return self._process.call_pickled(pickled_call, in_background).result()

    def detect_hangs(self, seconds: float) -> None:
        self._process.detect_hangs(seconds)


class RayWorker:
    """A `Worker` on a node of the Ray cluster. It dies with the process that made it."""

    def __init__(self, name: str, environment: Mapping[str, str], **ray_options: Any) -> None:
        """It returns at once. The future of `locate` is done when Ray has found a node."""
        actor_class = ray.remote(WorkerActor).options(max_concurrency=MAX_CONCURRENT_CALLS, **ray_options)
        self._actor: Any = actor_class.remote(environment, name)

    def locate(self) -> Future[Location]:
        return _as_future(self._actor.location.remote(), lambda location: location)

    def call(self, function: Callable[..., Result], *arguments: Any, in_background: bool = False) -> Future[Result]:
        """Unlike on one machine, two calls keep their order only if the first has returned."""
        return _as_future(self._actor.call.remote(pickle.dumps((function, arguments)), in_background), pickle.loads)

    def detect_hangs(self, seconds: float) -> None:
        self._actor.detect_hangs.remote(seconds)

    def kill(self) -> None:
        ray.kill(self._actor)


def describe_error(error: Exception) -> str:
    """Returns why a call to an actor failed. For one of Headrace's own errors, Ray's traceback is left out."""
    return str(_unwrap(error))


def not_installed_error(error: Exception) -> LoadError:
    return LoadError(f"Ray cannot run Headrace; is it installed on every node? {error}")


def _unwrap(error: BaseException) -> HeadraceError:
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, HeadraceError):
        return cause
    if isinstance(error, RayActorError) and error.actor_init_failed:
        return not_installed_error(error)
    if isinstance(error, RayActorError):
        return WorkerDiedError("its process or its node died")
    return WorkerDiedError(str(error))


def _as_future(reference: Any, convert: Callable[[Any], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def finish(finished: Future[Any]) -> None:
        try:
            future.set_result(convert(finished.result()))
        except Exception as error:
            future.set_exception(_unwrap(error))

    reference.future().add_done_callback(finish)
    return future
