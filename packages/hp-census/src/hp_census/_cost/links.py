"""The time of a collective, from the links that its group crosses."""

import math

from hp_census._inputs.job import Job
from hp_census._inputs.speeds import Speed
from hp_census._setup.axes import Ranks, axis_groups
from hp_census._setup.axes.expert import Routing


def groups_of(job: Job, routing: Routing | None = None) -> dict[str, Ranks]:
    """A rank's groups, by name. Consecutive ranks share a node, so the innermost axis gets the fastest links."""
    stride = job.tp if job.ep == 1 else job.ep
    groups = axis_groups(job) | {
        "shards": Ranks(job.fsdp, job.tp),
        "replicas": Ranks(job.replicas, job.tp * job.fsdp),
        "expert shards": Ranks(job.expert_shards, stride),
        "expert replicas": Ranks(job.expert_replicas, stride * job.expert_shards),
    }
    if routing is not None and job.ep_by_node and (nodes := -(-job.ep // job.speeds.node_size)) > 1:
        groups["ep"] = groups["ep"]._replace(distinct=routing.nodes_reached(nodes) / routing.top_k)
    return groups


def collective_seconds(speed: Speed, kind: str, nbytes: float, group: Ranks) -> float:
    """`nbytes` is the size of the collective's larger side. `kind` may also be "send", to the group's next rank."""
    if group.size == 1 or not nbytes:
        return 0.0
    local = min(max(speed.node_size // group.stride, 1), group.size)  # The members in one node.
    nodes = -(-group.size // local)
    peers = 1 if kind == "send" else max(local - 1, 1)
    share = min(peers / max(speed.node_size - 1, 1), 1) if speed.full_mesh else 1
    inside, between = (1e9 * speed.link_efficiency * gbps for gbps in (share * speed.node_gbps, speed.network_gbps))
    latency = speed.latency_us * 1e-6
    if kind == "send":
        return latency + nbytes / (inside if nodes == 1 else between)
    latency *= math.ceil(math.log2(group.size))
    if kind == "all_to_all":  # Every peer gets an equal part, and both kinds of link work at once.
        crossing = nbytes * group.distinct * (group.size - local) / group.size
        # Rows that cross as one are handed on within the node at which they arrive.
        within = nbytes * (local - 1) / (local if group.distinct < 1 else group.size)
        return latency + max(within / inside, crossing / between)
    if speed.full_mesh:  # One phase is within the nodes, and one between them, in which each member carries a part.
        once = latency + nbytes / local * ((local - 1) / inside + (nodes - 1) / nodes / between)
    else:  # Behind a switch there is a ring through each member's port, and the slower kind of link sets the pace.
        links = [inside] if nodes == 1 else [between] if local == 1 else [inside, local * between]
        once = latency + nbytes * (group.size - 1) / group.size / min(links)
    return 2 * once if kind == "all_reduce" else once


def host_seconds(speed: Speed, nbytes: float) -> float:
    return nbytes / (speed.host_gbps * 1e9 * speed.link_efficiency)


def exposed(speed: Speed, transfer: float, kernels: float) -> float:
    """The seconds that a transfer adds to the step, if it runs beside kernels that take `kernels` seconds."""
    return transfer - speed.overlap * min(transfer, kernels)
