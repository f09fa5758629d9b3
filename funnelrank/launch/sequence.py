"""Lets one command launch many times, with work of its own in between, whatever started its processes.

Only torchrun needs this. Its other processes cannot know what the driver will launch, so they follow until dismissed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from funnelrank.errors import Error, Stopped
from funnelrank.job.training import Launch
from funnelrank.launch import follow, is_follower, is_started_by_others, launch, on_driver

T = TypeVar("T")


@dataclass(frozen=True)
class _Dismissal:
    outcome: tuple[Any] | Error


def lead(settings: Launch, work: Callable[[], T]) -> T:
    """Calls `work` on the driver alone, and returns its result on every process. `work` may launch often."""
    if not is_started_by_others():
        return work()
    if is_follower():
        dismissal = _follow_until_dismissed(settings)
    else:
        try:
            dismissal = _Dismissal((work(),))
        except Stopped:
            raise  # the others had the same signal
        except Error as error:
            dismissal = _Dismissal(error)
        with on_driver(settings):
            pass
        launch(settings, partial(_give, dismissal))
    if isinstance(dismissal.outcome, Error):
        raise dismissal.outcome
    result: T = dismissal.outcome[0]
    return result


@contextmanager
def between_launches(settings: Launch) -> Iterator[None]:
    """Holds long work of the driver's, inside `lead`, so that the other processes do not take it for a hang."""
    with on_driver(settings):
        yield
    if is_started_by_others():
        launch(settings, partial(_give, None))


def _follow_until_dismissed(settings: Launch) -> _Dismissal:
    while True:
        try:
            result = follow(settings)
        except Stopped:
            raise
        except Error:
            continue  # the driver has it too, and decides whether to go on
        if isinstance(result, _Dismissal):
            return result


def _give(value: T, _: object) -> T:
    return value
