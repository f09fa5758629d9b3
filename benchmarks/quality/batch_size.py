"""What the default batch size, which grows with the log, costs in AUC against a batch of 1,024.

A small model trains for one epoch on 80 million simulated rows. The logs take about 3 GB in TMPDIR.
"""

import tempfile
from pathlib import Path

import funnelrank
from benchmarks.quality import runs
from benchmarks.race import command_line
from benchmarks.record import record
from benchmarks.workloads import example

_ROWS, _TOY_ROWS = (80_000_000, 100_000, 4_000_000), (20_000, 5000, 5000)
_SMALL_MODEL = "model={sharing: bottom, expert_layers: [64, 32], tower_layers: [16]}"
_CONTENDERS = {"default": [], "1,024": ["train.batch_size=1024"]}


def trained_and_tested(logs: dict[str, Path], folder: Path, seed: int, *overrides: str) -> dict[str, float]:
    job = runs.on(example("shop/job"), logs, folder, seed)
    summary = funnelrank.train(job, [_SMALL_MODEL, *overrides])
    tasks = funnelrank.evaluate(job["run"]["dir"], logs["test"])["tasks"]
    return {
        "steps": summary["steps"],
        "click AUC": tasks["click"]["auc"],
        "conversion AUC": tasks["conversion"]["auc"],
        "joint conversion AUC": tasks["conversion"]["joint_auc"],
    }


def main(arguments: list[str] | None = None) -> None:
    parser = command_line(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        logs = runs.simulated_logs("shop", folder, _TOY_ROWS if options.toy else _ROWS, options.seed)
        figures = {
            name: trained_and_tested(logs, folder, options.seed, *overrides) for name, overrides in _CONTENDERS.items()
        }
    record("batch_size", figures, options.out)


if __name__ == "__main__":
    main()
