"""Declares a command with a plain usage line and an example."""

from collections.abc import Callable
from typing import Any, TypeVar

import typer
from typer.core import TyperCommand

F = TypeVar("F", bound=Callable[..., None])


def command(app: typer.Typer, example: str) -> Callable[[F], F]:
    """The function's docstring is both the command's `--help` and its section of the reference, so write Markdown."""
    return app.command(cls=_Command, epilog=f"\b\nExample:\n  funnelrank {example}")  # \b: do not wrap the lines


def usage(command: Any) -> list[str]:
    """The words after a command's name. Typer's own usage line shows hidden arguments, and no required option."""
    arguments, options = (
        [each for each in command.params if each.param_type_name == kind and not each.hidden]
        for kind in ("argument", "option")
    )
    return [
        *(each.metavar if each.required else f"[{each.metavar}]" + "..." * (each.nargs < 0) for each in arguments),
        *(f"{each.opts[0]} {each.metavar}" for each in options if each.required),
        *["[OPTIONS]"] * any(not each.required for each in options),
    ]


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return usage(self)
