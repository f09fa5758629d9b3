"""What `plan` prints."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from funnelrank.cli.printing import as_line, as_table


def as_plan(result: Mapping[str, Any]) -> None:
    tables = []
    for name, each in result["tables"].items():
        shape = (f"{each['rows']:,}", str(each["dim"]), each["sharding"], each["placement"], _ranges(each["gpus"]))
        tables.append([name, *shape, _size(each["weight_bytes"]), _size(each["optimizer_bytes"])])
    as_table(["table", "rows", "dim", "sharding", "placement", "GPUs", "weights", "optimizer"], tables)
    alike: dict[tuple[str, str], list[int]] = {}
    for gpu, each in enumerate(result["gpus"]):
        alike.setdefault((_size(each["gpu_bytes"]), _size(each["host_bytes"])), []).append(gpu)
    as_line("")
    as_table(["GPUs", "on each GPU", "on its host"], [[_ranges(gpus), *sizes] for sizes, gpus in alike.items()])
    as_line(f"\nEach GPU's figure includes {_size(result['dense_bytes'])} for the dense model, but not activations.")
    as_line(f"A checkpoint takes {_size(result['checkpoint_bytes'])}.")


def _ranges(numbers: Iterable[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"
