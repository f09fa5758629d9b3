"""What an hourly cycle gains over one model on EB-NeRD's last day, from `examples/news` and `init`'s draft.

Each hour is scored by the model that would be served during it, which was released when the hour before had ended.

python -m benchmarks.quality.hourly
"""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import funnelrank
from benchmarks.quality import runs
from benchmarks.quality.news import auc_within_requests
from benchmarks.workloads import REAL_DATA
from funnelrank.job import syntax
from funnelrank.releases.periods import shifted

_RECIPE = Path(__file__).parents[2] / "examples" / "news" / "recipe.yaml"
_KEPT_COLUMNS = ["impression_id", "click"]


def report(name: str, rows: pd.DataFrame) -> None:
    auc = auc_within_requests(rows, rows.pred_click.to_numpy())
    print(f"{name}: AUC within requests {auc:.4f}, calibration {rows.pred_click.mean() / rows.click.mean():.2f}")


def main(folder: Path) -> None:
    logs, out = folder / "logs", folder / "out"
    events = REAL_DATA / "ebnerd" / "behaviors.parquet"
    recipe = syntax.parse(_RECIPE.read_text()) | {"events": str(events), "out": str(logs), "period": "hour"}
    funnelrank.prepare(recipe)
    job = syntax.parse(funnelrank.init(logs / "train", labels=["click"])) | {"run": {"dir": str(folder / "run")}}
    report("One model", funnelrank.predict(runs.train(job), logs / "test", keep=_KEPT_COLUMNS).to_pandas())

    decisions = funnelrank.cycle(job, recipe, ["cycle.keep=30"], out=out)["decisions"]
    print(Counter(decision["status"] for decision in decisions))
    released = [decision["period"] for decision in decisions if decision["passed"]]
    scored = []
    for partition in sorted(logs.glob("test/dt=*/hour=*")):
        hour = f"{partition.parent.name.removeprefix('dt=')}T{partition.name.removeprefix('hour=')}"
        served = max(period for period in released if period <= shifted(hour, -2))
        scored.append(funnelrank.predict(out / served / "bundle", partition, keep=_KEPT_COLUMNS).to_pandas())
    report("By the hour", pd.concat(scored, ignore_index=True))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
