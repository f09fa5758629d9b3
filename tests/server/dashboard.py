"""The dashboard's queries of a server's metrics."""

import json

from funnelrank.server.metrics import PREFIX
from funnelrank.server.state_metrics import STATE_METRICS
from tests.k8s.manifests import K8S


def serving_queries():
    """Returns them as the tests' Prometheus takes them."""
    dashboard = json.loads((K8S / "components/prometheus/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    return [
        query.replace("$server", "workers").replace("$__rate_interval", "1m") for query in queries if PREFIX in query
    ]


def is_of_the_state(query):
    return any(PREFIX + name in query for name in STATE_METRICS)
