"""The tables and the dense model together, on one worker."""

import logging
import socket
from collections import Counter

import torch

from funnelrank.embeddings.lookup import Lookup, as_inputs
from funnelrank.embeddings.planning import HAS_GPU_KERNELS, Cluster, on_devices, plan_tables
from funnelrank.embeddings.shards import Shard, whole
from funnelrank.embeddings.tables import Tables
from funnelrank.embeddings.unpacking import Unpacked
from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job
from funnelrank.models.inputs import Inputs
from funnelrank.models.memory import host_memory, ranker_within
from funnelrank.models.objective import Objective
from funnelrank.stream.pool import default_threads
from funnelrank.workers.team import Team

log = logging.getLogger(__name__)


class Network:
    """The tables are allocated, and hold nothing until they are initialised or loaded."""

    def __init__(
        self, job: Job, encoding: Encoding, team: Team, by_item: bool = False, training_rows: int | None = None
    ) -> None:
        """`by_item` looks every sequence up item by item, as a bundle does, even one that a table could pool.

        `training_rows` is this worker's batch, if the network is to be trained.
        """
        self.job, self.encoding, self.team = job, encoding, team
        self.objective = Objective(job.graph, encoding.label_means)
        own = _cluster(team, team.device)
        memory = own.device_memory or own.host_memory
        self.ranker = team.alone(lambda: ranker_within(job, encoding, memory, training_rows)).to(team.device)
        device = torch.device("cpu") if _tables_stay_on_host(job.embeddings.placement, team) else team.device
        cluster = _cluster(team, device)
        plan = team.lead(lambda: plan_tables(job, encoding, cluster, by_item))
        self.tables = Tables(job, encoding, on_devices(plan, team.each(lambda: str(device))), team, device, by_item)

    @property
    def threads(self) -> int:
        """The number of decoding threads. The launcher has set torch's threads to this worker's share of the cores."""
        return self.job.data.threads or default_threads(torch.get_num_threads())

    def look_up(self, batch: Batch) -> Lookup:
        """Looks a batch up without prefetching. All the workers must have the same batch."""
        packer = self.tables.packer
        return self.tables.lookup(self.tables.request(packer.pack([batch], packer.least_shape([batch]))))

    def inputs(self, lookup: Lookup) -> tuple[Inputs, Unpacked]:
        return as_inputs(lookup, self.encoding, self.tables.packer)

    def dense_weights(self) -> list[Shard]:
        return [whole(f"dense/{name}", each) for name, each in self.ranker.state_dict().items()]

    def weights(self) -> list[Shard]:
        """All that scoring reads."""
        return [*self.tables.weights(), *self.tables.counts(), *self.dense_weights()]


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


def _cluster(team: Team, device: torch.device) -> Cluster:
    machines = team.each(lambda: (socket.gethostname(), host_memory()))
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
