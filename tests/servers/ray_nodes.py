"""The process behind `ray_cluster`, which gives it a safe environment: ray_nodes.py GCS_PORT DASHBOARD_PORT SIZES.

`ray start` adds no second node while Ray is held to loopback. `ray.cluster_utils` is made for that.
"""

import json
import os
import sys
import time

from ray.cluster_utils import Cluster

NODE = {
    "node_ip_address": "127.0.0.1",
    "resources": {"slot": 1, "TPU": 0},  # Ray asks a metadata address about any TPU that it finds.
    "object_store_memory": 100 << 20,
    "dashboard_agent_listen_port": 0,  # The default would clash between nodes and between clusters.
}


def main(gcs_port: int, dashboard_port: int, sizes: list[list[int]]) -> None:
    head, second = (NODE | {"num_cpus": cpus, "num_gpus": gpus} for cpus, gpus in sizes)
    parent = os.getppid()
    cluster = Cluster(enable_token_auth=True)
    cluster.add_node(
        **head,
        gcs_server_port=gcs_port,
        include_dashboard=True,
        dashboard_host="127.0.0.1",
        dashboard_port=dashboard_port,
    )
    cluster.add_node(**second)
    # If the tests are killed outright, Ray's exit hooks end the nodes.
    while os.getppid() == parent:
        time.sleep(1)


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
