"""A job for each structure, method and balancer, and a log that they can all train on."""

import numpy as np
import pyarrow as pa

from funnelrank.models.sharing import STRUCTURES
from funnelrank.trainer.balancers import BALANCERS
from tests.logs import funnel, small_job

CLICK, BUY = {"label": "click"}, {"label": "buy", "given": "click"}
FEATURES = {"user": {"type": "id", "buckets": 1000}, "colour": "category", "price": "number"}
SEEN = {"type": "sequence", "table": "user", "query": "user"}
FAMILY = {
    **{name: {"model": {"sharing": name}} for name in STRUCTURES},
    **{name: {"tasks": {"click": CLICK, "buy": BUY | {"method": name}}} for name in ("block", "esmm", "ipw", "dr")},
    **{name: {"train": {"balance": name}} for name in BALANCERS},
    "listwise": {
        "data": {"request": "request"},
        "tasks": {
            "click": CLICK | {"listwise": 1},
            "buy": BUY | {"method": "esmm", "listwise": 2},
            "spend": {"label": "spend", "given": "click", "kind": "amount", "listwise": 0.5},
        },
    },
    "amounts and rates": {
        "tasks": {
            "click": CLICK,
            "spend": {"label": "spend", "given": "click", "kind": "amount", "stop_gradient": True},
            "share": {"label": "buy", "kind": "rate", "loss": "mse", "lr_scale": 2},
        }
    },
    "noise": {"model": {"dropout": 0.2, "gate_dropout": 0.2, "levels": 3, "gate": ["attention", "sigmoid", "softmax"]}},
    "schedules": {"train": {"optimizer": {"warmup_steps": 9, "weight_decay": 0.1, "clip_norm": 0.1}}},
    "histories": {
        "features": FEATURES
        | {"seen": SEEN | {"timestamps": "seen_at"}, "met": SEEN | {"encoder": "transformer"}, "liked": "sequence"}
        | {"tags": {"type": "id", "table": "user"}, "slot": {"type": "category", "role": "bias"}}
    },
    "plug-in": {"model": {"sharing": "embedding", "tower": "tests.plugins:Centred"}},
}


def family_log(rows):
    table, random = funnel(rows), np.random.default_rng(1)
    lists = pa.array([random.integers(0, 50, size) for size in random.integers(0, 6, rows)])
    more = dict.fromkeys(("seen", "seen_at", "met", "liked", "tags"), lists)
    more["slot"] = pa.array(random.integers(0, 3, rows), mask=random.random(rows) < 0.2)
    more["request"] = np.cumsum(random.random(rows) < 0.15)
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | more)


def family_job(folder, name):
    job = small_job(folder, **FAMILY[name])
    job["train"]["batch_size"] = 128
    if job["model"].get("sharing") in ("embedding", "gated"):
        del job["model"]["expert_layers"]
    if "tower" in job["model"]:
        del job["model"]["tower_layers"]
    return job
