import math
import re

from funnelrank.server.metrics import METRICS, PREFIX
from tests.k8s.manifests import ALERTS, ROOT
from tests.server.client import serving
from tests.server.dashboard import is_of_the_state, serving_queries
from tests.servers.prometheus import prometheus


def test_the_dashboards_row_and_the_alerts_read_what_a_server_gives_and_the_manual_has_each_metric(
    bundle, held_out, tmp_path
):
    queries = [query for query in serving_queries() if not is_of_the_state(query)]  # tests/state has the others
    series = {name for name in re.findall(rf"{PREFIX}\w+", str(ALERTS)) if not is_of_the_state(name)}
    with serving(bundle, tmp_path) as server, prometheus(tmp_path, [server.port]) as scraper:

        def has_rates():
            server.call("/score", {"candidates": held_out[0][:20].to_pylist()})
            counters = ("feature_rows_total", "number_values_total")
            return all(scraper.query(f"min(rate({PREFIX}{name}[1m])) > 0") for name in counters)

        server.until(has_rates)
        assert queries and series
        for query in (*queries, *series):
            found = scraper.query(query)
            assert found and all(math.isfinite(value) for _, value in found), query
    assert [name for name in METRICS if f"`{name}`" not in (ROOT / "docs/reference/monitoring.md").read_text()] == []
