"""From a job file and its overrides to a checked job, or to a message that names the key."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from funnelrank.errors import UserError
from funnelrank.job import syntax
from funnelrank.job.overrides import Overrides, as_strings
from funnelrank.job.schema import Job
from funnelrank.job.section import Mistake, Section

JobLike = str | os.PathLike[str] | Mapping[str, Any]
T = TypeVar("T")
S = TypeVar("S", bound=Section)
MAX_BYTES = 2**19
_MOST_PROBLEMS = 20


def load_job(job: JobLike, overrides: Overrides = ()) -> Job:
    """`job` is a job file's path or its contents."""
    return load(Job, job, overrides)


def load(schema: type[S], source: JobLike, overrides: Overrides) -> S:
    """A job, or another document that is written as one is, such as a recipe."""
    overrides, what = as_strings(overrides), schema.__name__.lower()
    if isinstance(source, Mapping):
        return checked(TypeAdapter(schema), _shallow(overridden(source, overrides), f"the {what}"), f"the {what}")
    origin, text = os.fspath(source), _read(source, what)
    values = _shallow(overridden(_mapping(schema, text, origin), overrides), origin)
    lines = cache(lambda: syntax.line_finder(text))
    keys = [override.partition("=")[0] + "." for override in overrides]

    def place(path: list[str]) -> str:
        dotted = ".".join(path) + "."
        from_override = any(dotted.startswith(key) or key.startswith(dotted) for key in keys)
        return origin if from_override or not path else f"{origin}, line {lines()(path)}"

    return checked(TypeAdapter(schema), values, place)


def as_written(job: JobLike) -> dict[str, Any]:
    """The job's own keys, with no default filled in."""
    return dict(job) if isinstance(job, Mapping) else parse_job(_read(job, "job"), os.fspath(job))


def _read(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        with open(path, "rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot read the {what} file: {error.strerror}.") from error
    if len(text) > MAX_BYTES:
        raise UserError(
            f"{path}: is over {MAX_BYTES // 1024} KiB, the limit for a {what} file. Name many columns with one "
            "`columns` pattern, and many files with their folder."
        )
    return text


def _shallow(values: T, origin: str) -> T:
    """An override or a mapping can nest deeper than a file may, and the run's job.yaml must load again."""
    level: list[Any] = [values]
    for _ in range(syntax.MAX_DEPTH):
        holders = {id(each): each for each in level if isinstance(each, dict | list)}.values()
        level = [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise UserError(f"{origin}: is nested more than {syntax.MAX_DEPTH} deep, which is the limit. Flatten it.")
    return values


def parse_job(text: str | bytes, origin: str) -> dict[str, Any]:
    return _mapping(Job, text, origin)


def _mapping(schema: type[Section], text: str | bytes, origin: str) -> dict[str, Any]:
    values = _parse(text, origin)
    if not isinstance(values, dict):
        *keys, last = (key for key, field in schema.model_fields.items() if field.is_required())
        raise UserError(
            f"{origin}: a {schema.__name__.lower()} file is a mapping with the keys {', '.join(keys)} and {last}."
        )
    return values


def checked(schema: TypeAdapter[T], values: object, origin: str | Callable[[list[str]], str]) -> T:
    """`origin` names where the values came from, or where the one at a path of keys did."""
    try:
        return schema.validate_python(values)
    except ValidationError as error:
        described = (_describe(each, values) for each in error.errors()[:_MOST_PROBLEMS])
        problems = (f"{origin(path) if callable(origin) else origin}: {text}" for path, text in described)
        raise UserError("\n".join(dict.fromkeys(problems))) from None


def overridden(values: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    values = dict(values)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not text.strip() or "" in key.split(".") or key.count(".") >= syntax.MAX_DEPTH:
            raise UserError(f'"{override}" is not an override. Write KEY=VALUE, as in train.epochs=3.')
        if re.match(r"""([^'"]*\s)?#""", text):
            raise UserError(f"{override}: YAML would drop what follows the #. Put the value in quotes.")
        values = _with(values, key.split("."), _parse(text, override), override)
    return values


def _with(holder: Any, path: list[str], value: object, override: str) -> Any:
    """A copy of `holder` with the value set. A copy, since a YAML alias shares what it names."""
    if not path:
        return value
    key, rest = path[0], path[1:]
    holder = {} if holder is None else copy.copy(holder)
    if isinstance(holder, dict):
        # A feature's name may have dots of its own, so the longest name that is there wins.
        steps = next((n for n in range(len(path), 1, -1) if ".".join(path[:n]) in holder), 1)
        key, rest = ".".join(path[:steps]), path[steps:]
        if value is None and not rest and key in holder:
            del holder[key]
        else:  # a null for a key that is not there stays, so that a misspelling shows
            holder[key] = _with(holder.get(key), rest, value, override)
    elif isinstance(holder, list) and key.isdecimal() and len(key) < 10 and int(key) < len(holder):
        holder[int(key)] = _with(holder[int(key)], rest, value, override)
    else:
        raise UserError(f'{override}: the job has {holder!r:.80} there, with no "{key}". Override the whole value.')
    return holder


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return syntax.parse(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}.{_whitespace_hint(str(error.problem), text)}") from None
    except yaml.reader.ReaderError as error:
        before = text[: error.position]
        number = 1 + (before.count("\n") if isinstance(before, str) else before.count(b"\n"))
        raise UserError(f"{origin}, line {number}: is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def _whitespace_hint(problem: str, text: str | bytes) -> str:
    """Advice about a character that looks like a space. YAML may fail only on a later line."""
    if "\\t" in problem:
        return " Indent with spaces, and use no tabs."
    text = text if isinstance(text, str) else text.decode(errors="replace")
    if "no-break" not in problem and (found := re.search("(:|^ *-?)\xa0", text, re.MULTILINE)):
        number = 1 + text.count("\n", 0, found.start())
        return f" Line {number} holds a no-break space. Type a plain one."
    return ""


def _describe(error: ErrorDetails, values: object) -> tuple[list[str], str]:
    """The path of keys to a mistake, and a sentence about it."""
    path = _as_typed(error["loc"], values)
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, Mistake):
        return [*path, *cause.key.split(".")], f"{'.'.join([*path, cause.key])} {cause}"
    if error["type"] == "missing":
        above = _as_typed(error["loc"][:-1], values)  # a key that is left empty is missing too
        return path, f"{'.'.join([*above, str(error['loc'][-1])])} is required."
    if cause:
        return path, f"{'.'.join(path)}: {cause}"
    wanted = "Input should be a mapping" if error["type"] == "model_type" else error["msg"]
    return path, f"{'.'.join(path)}{': ' if path else ''}{wanted}, not {error['input']!r:.80}."


def _as_typed(location: tuple[int | str, ...], values: Any) -> list[str]:
    """The steps of an error's location that the user wrote, without those that a shorthand adds."""
    path = []
    for step in location:
        if step in values if isinstance(values, dict) else isinstance(values, list) and type(step) is int:
            path.append(str(step))
            values = values[step]
    return path
