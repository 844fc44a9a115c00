"""Shares out a Ray cluster's cores and memory among a service's workers."""

import math
from collections.abc import Mapping, Sequence

from headrace.cluster.roster import Claim
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.pools import ROLES, Pools


def claim_for(nodes: Sequence[Mapping[str, float]], options: Options, pools: Pools) -> Claim:
    """`nodes` are their resources. Every rank gets the same: the most with which all workers fit.

    That is the most workers there may be; or the fewest, where --threads says what each should have, so that a pool
    which grows asks Ray's autoscaler for more machines. Where ranks outnumber cores, they share them.
    """
    if not (nodes := [node for node in nodes if node.get("CPU")]):
        raise LoadError("no node of the Ray cluster has a CPU for workers")
    ranks = max(pools.ranks_of(role, options) for role in ROLES if pools.count(role).most)
    workers = sum(pools.count(role).least if options.threads else pools.count(role).most for role in ROLES)
    sizes = {node["CPU"] / (count * ranks) for node in nodes for count in range(1, workers + 1)}
    cpus = max(s for s in sizes if sum(math.floor(node["CPU"] / (s * ranks) + 1e-9) for node in nodes) >= workers)
    memory = min(node.get("memory", 0) * cpus / node["CPU"] for node in nodes if node["CPU"] + 1e-9 >= cpus * ranks)
    threads = options.threads or max(1, math.floor(cpus + 1e-9))
    return Claim(min(cpus, threads), threads, int(memory))


def as_ray_counts(cpus: float) -> float:
    """Ray takes whole numbers, or a fraction of one to four places."""
    return math.floor(cpus + 1e-9) or math.floor(cpus * 1e4) / 1e4
