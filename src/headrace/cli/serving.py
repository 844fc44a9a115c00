"""Opens the service that `serve`'s flags ask for: an engine in this process, or a front end to Ray workers."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from functools import partial

from headrace.cluster.frontend import FrontEnd
from headrace.cluster.joining import ray_session
from headrace.cluster.membership import ClusterConfig
from headrace.core.disagg import DisaggConfig
from headrace.core.options import Options
from headrace.models.registry import Architecture
from headrace.pipeline.launcher import StageLauncher
from headrace.service.memory_budget import MemoryContext
from headrace.service.model_files import find_model
from headrace.service.pipeline_service import open_engine_service
from headrace.service.service import Service
from headrace.service.startup_report import describe_sampling, describe_template

log = logging.getLogger(__name__)

MIN_AGENT_CONTEXT = 32768


@contextlib.contextmanager
def open_service(
    model: str,
    options: Options,
    disagg: DisaggConfig,
    served_names: Sequence[str],
    media_hosts: Sequence[str],
    drill: str | None,
) -> Iterator[Service]:
    """Yields the service, and closes it afterwards. Without `served_names`, its name is `model`."""
    name, *aliases = dict.fromkeys(filter(None, served_names)) or [model]
    with _open(model, options, disagg, name, media_hosts, drill) as service:
        service.aliases = aliases
        log.info("%s", describe_sampling(service.generation_defaults))
        log.info("%s", describe_template(service.input_processor.template, options.chat_template is not None))
        if service.max_model_len < MIN_AGENT_CONTEXT:
            log.info("This context suits chat, and is too short for a coding agent: see docs/clients.md")
        yield service


@contextlib.contextmanager
def _open(
    model: str, options: Options, disagg: DisaggConfig, name: str, media_hosts: Sequence[str], drill: str | None
) -> Iterator[Service]:
    if not disagg.is_enabled:
        with _stage_launcher(disagg.ray_address) as launcher:
            memory = MemoryContext(owns_process=True)
            service = open_engine_service(model, options, name, memory, media_hosts, launcher=launcher)
            with contextlib.closing(service):
                yield service
        return

    cluster_config = _cluster_config(model, options, disagg, drill)
    with ray_session(disagg.ray_address) as environment:
        from headrace.cluster.ray_client import RayClient

        cluster_client = RayClient(name, cluster_config, environment)
        with contextlib.closing(FrontEnd(cluster_config, cluster_client, name, media_hosts)) as front_end:
            yield front_end


@contextlib.contextmanager
def _stage_launcher(ray_address: str | None) -> Iterator[StageLauncher | None]:
    if ray_address is None:
        yield None
        return
    with ray_session(ray_address) as environment:
        from headrace.cluster.stage_launcher import RayLauncher

        yield RayLauncher(environment)


def _cluster_config(model: str, options: Options, disagg: DisaggConfig, drill: str | None) -> ClusterConfig:
    folder = find_model(model, options.revision)
    Architecture.read(folder.path)  # This refuses an unsupported model at once, without the wait for Ray.
    inject_fault = None
    if drill:
        from headrace.feedback.drills import plant_for_good

        inject_fault = partial(plant_for_good, drill)
    return ClusterConfig(folder.location, options, disagg, inject_fault, folder.commit)
