"""The arguments that the Python API's functions share. Each takes data frames for paths, and a mapping of overrides."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import wraps
from numbers import Integral
from typing import Any, ParamSpec, Protocol, TypeVar

from funnelrank.errors import UserError
from funnelrank.job.metrics import DEFAULT_CUTOFF
from funnelrank.job.training import Launch

P = ParamSpec("P")
T = TypeVar("T")
# The keys that take the path of a table of rows, and how many keys deep one of them can lie.
_SOURCE_KEYS = {"DATA", "train", "valid", "path", "events", "table"}
_DEEPEST_SOURCE = 6


class Frame(Protocol):
    """A pandas or Polars data frame, an Arrow table, or anything else that exports an Arrow stream."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


PathLike = str | os.PathLike[str]
DataLike = PathLike | Frame | Mapping[str, Any] | Sequence[PathLike | Frame | Mapping[str, Any]]
"""Whatever `data.train` can be."""


def accepts_frames(function: Callable[P, T]) -> Callable[P, T]:
    """Replaces each frame among the function's arguments by a path, which lasts as long as the call."""
    signature = inspect.signature(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        with ExitStack() as files:
            for name in given.keys() & {"job", "recipe"}:
                if not isinstance(given[name], str | os.PathLike | Mapping):
                    raise UserError(
                        f"{name}: is a {type(given[name]).__name__}, but must be a file's path or a mapping. A data "
                        f"frame goes inside the {name}, in place of a path."
                    )
                given[name] = replace_frames_with_paths(given[name], [], files)
            if "data" in given:
                given["data"] = replace_frames_with_paths(given["data"], ["DATA"], files)
            if isinstance(given.get("overrides"), Mapping):
                given["overrides"] = replace_frames_with_paths(given["overrides"], [], files)
            return function(*bound.args, **bound.kwargs)

    return call


def replace_frames_with_paths(value: Any, keys: list[str], files: ExitStack) -> Any:
    """Returns the value at these keys, with a path for each frame in it. `files` keeps those paths valid."""
    if _is_frame(value):
        key = ".".join(keys)
        names = [name for name in key.split(".") if not name.isdecimal()]
        if not names or names[-1] not in _SOURCE_KEYS:
            raise UserError(f"{key}: cannot be a data frame. A frame stands only for the path of a table of rows.")
        from funnelrank.parquet.frames import frame_as_path  # a mistake in a recipe need not wait for Arrow

        return files.enter_context(frame_as_path(value, key))
    if len(keys) >= _DEEPEST_SOURCE:
        return value
    if isinstance(value, Mapping):
        return {name: replace_frames_with_paths(item, [*keys, str(name)], files) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [replace_frames_with_paths(item, [*keys, str(position)], files) for position, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return value


def as_names(names: Iterable[str]) -> list[str]:
    """Returns an argument that is one name, or several, as a list."""
    return [names] if isinstance(names, str) else list(names)


def checked_cutoffs(at: Iterable[int]) -> list[int]:
    """Returns the default K and the values in `at`, sorted."""
    cutoffs = [at] if isinstance(at, int) else list(at)
    for cutoff in cutoffs:
        if not (isinstance(cutoff, Integral) and 0 < cutoff < 10**9):
            raise UserError(f"--at: is {cutoff!r}, but must be a whole number from 1 up, such as 5 for ndcg@5.")
    return sorted({DEFAULT_CUTOFF, *map(int, cutoffs)})


def require_one_machine(settings: Launch, why: str) -> None:
    """Refuses workers that may run on other machines. `why` says what they could not do there, and the cure."""
    in_ray_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if "TORCHELASTIC_RUN_ID" in os.environ:
        is_local = os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE")
    else:
        is_local = not (settings.backend == "ray" or (settings.backend == "auto" and in_ray_job))
    if not is_local:
        raise UserError(f"The workers may run on other machines, so {why}")


def require_frames_in_reach(settings: Launch) -> None:
    """Raises UserError if a data frame is in use, and the workers may run on other machines."""
    from funnelrank.parquet.frames import has_frames

    if has_frames():
        require_one_machine(
            settings,
            "they cannot read a data frame. Write it as Parquet where every machine can read it, or run on one "
            "machine, with launch.backend=local.",
        )


def _is_frame(value: object) -> bool:
    """Returns whether the value is a data frame. A Polars LazyFrame counts, so that it gets an error of its own."""
    return hasattr(type(value), "__arrow_c_stream__") or type(value).__name__ == "LazyFrame"
