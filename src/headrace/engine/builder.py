"""The one place where an engine is assembled. Serving, the instruments, the planner and the tests all come here."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from headrace.cache.disk import DiskCache
from headrace.cache.kv_cache_manager import KVCacheManager
from headrace.core.hooks import Hooks
from headrace.core.load import ExpertCacheStats
from headrace.core.multimodal import ImageEncoder
from headrace.core.plan import Executor
from headrace.core.state import StateLayout
from headrace.engine.engine import Engine
from headrace.engine.metrics import Metrics
from headrace.kv_connector.disk import DiskConnector
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.kv_connector import KVConnector
from headrace.scheduler.scheduler import Scheduler
from headrace.speculation.speculator import Speculator


def build_engine(
    name: str,
    executor: Executor,
    layout: StateLayout,
    num_blocks: int,
    config: SchedulerConfig,
    *,
    enable_prefix_caching: bool = True,
    disk_cache: DiskCache | None = None,
    connectors: Sequence[KVConnector] = (),
    speculator: Speculator | None = None,
    encoder: ImageEncoder | None = None,
    hooks: Hooks | None = None,
    read_expert_stats: Callable[[], ExpertCacheStats] | None = None,
) -> Engine:
    """`name` labels the metrics. `layout` and `num_blocks` describe the block pool of the executor's runner."""
    hooks = hooks or Hooks()
    cache = KVCacheManager(
        layout, num_blocks, executor.storage, enable_prefix_caching, saves_to_disk=disk_cache is not None
    )
    if disk_cache:
        # The first connector wins a tie, and a read from this machine's disk costs another worker nothing.
        connectors = [DiskConnector(disk_cache, cache, executor, hooks), *connectors]
    config = replace(config, num_pipeline_stages=executor.max_concurrent_batches)
    scheduler = Scheduler(cache, config, connectors, encoded_images=() if encoder is None else encoder)
    return Engine(scheduler, executor, Metrics(name, scheduler), speculator, encoder, hooks, read_expert_stats)
