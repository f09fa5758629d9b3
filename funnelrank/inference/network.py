"""The tables and the dense model together, on one worker."""

import logging
import os
import socket
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from funnelrank.embeddings.lookup import Lookup
from funnelrank.embeddings.planning import HAS_GPU_KERNELS, Cluster, on_devices, plan_tables
from funnelrank.embeddings.shards import Shard, whole
from funnelrank.embeddings.tables import Tables
from funnelrank.embeddings.transfer import Request
from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job
from funnelrank.models.objective import Objective
from funnelrank.models.ranker import Ranker
from funnelrank.workers.team import Team

log = logging.getLogger(__name__)


class Network:
    """The tables are allocated, and hold nothing until they are initialised or loaded."""

    def __init__(self, job: Job, encoding: Encoding, team: Team, by_item: bool = False) -> None:
        """`by_item` looks every sequence up item by item, as a bundle does, even one that a table could pool."""
        self.job, self.encoding, self.team = job, encoding, team
        self.objective = Objective(job.graph, encoding.label_means)
        self.rows = -(-job.train.batch_size // team.size)
        """In a worker's usual batch."""
        # A GPU multiplies so fast that finding the repeats would cost more than it saves.
        self._finds_repeats = team.device.type == "cpu" and job.train.precision != "bf16"
        self.ranker = team.alone(lambda: Ranker(job, encoding, self.rows)).to(team.device)
        on_host = _tables_stay_on_host(job.embeddings.placement, team)
        device, group = (torch.device("cpu"), team.host_group) if on_host else (team.device, team.group)
        cluster = _cluster(team, device)
        plan = team.lead(lambda: plan_tables(job, encoding, cluster, by_item))
        self.tables = Tables(job, encoding, on_devices(plan, team.each(lambda: str(device))), group, device, by_item)

    def lookup(self, request: Request) -> Lookup:
        clock = self.team.clock
        lookup = self.tables.lookup(request, self.team.device, lambda: clock.charge("lookup"))
        clock.charge("exchange" if self.team.size > 1 else "lookup")
        repeats = self.ranker.encoder.few_valued.find(request.batch.bags) if self._finds_repeats else None
        return replace(lookup, inputs=lookup.inputs._replace(repeats=repeats))

    def weights(self) -> list[Shard]:
        return [
            *self.tables.weights(),
            *(whole(f"dense/{name}", each) for name, each in self.ranker.state_dict().items()),
        ]


def _tables_stay_on_host(placement: str, team: Team) -> bool:
    if placement == "host":
        return True
    if team.device.type == "cpu":
        if placement == "uvm" and team.is_leader:
            log.info("embeddings.placement is uvm, but there is no GPU to cache on: the tables stay in host memory.")
        return True
    if all(team.each(lambda: HAS_GPU_KERNELS)):
        return False
    if team.is_leader:
        log.warning(
            "embeddings.placement is %s, but this is FBGEMM's CPU build: the tables stay in host memory, which is "
            "slower. Install fbgemm-gpu in place of fbgemm-gpu-cpu, or set embeddings.placement=host.",
            placement,
        )
    return True


def _machine() -> tuple[str, int]:
    """This worker's host and its memory in bytes; or those of its container, which may have less."""
    limits = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    allowed = [int(text) for file in limits if file.exists() and (text := file.read_text().strip()).isdigit()]
    return socket.gethostname(), min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *allowed])


def _cluster(team: Team, device: torch.device) -> Cluster:
    machines = team.each(_machine)
    neighbours = Counter(host for host, _ in machines)
    counts = set(neighbours.values())
    gpu_memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return Cluster(
        workers=team.size,
        workers_per_node=counts.pop() if len(counts) == 1 else 1,
        device=device.type,
        host_memory=min(memory // neighbours[host] for host, memory in machines),
        device_memory=min(team.each(lambda: gpu_memory)),
    )
