"""Compares the output that a page shows with what was printed."""

import math
import re

_DECIMAL = re.compile(r"[-+]?\d+\.\d+(?:e[-+]\d+)?")
_BUNDLE_ID = re.compile(r"\b[0-9a-f]{16}\b")


def missing_lines(shown, printed):
    """The shown lines that were not printed, in that order. A line that ends in "…" need only start a printed one."""
    missing, rest = [], printed.splitlines()
    for line in shown.splitlines():
        if line.strip("─… "):
            at = next((at for at, candidate in enumerate(rest) if _matches(line, candidate)), None)
            if at is None:
                missing.append(line)
            else:
                rest = rest[at + 1 :]
    return missing


def _matches(shown, printed):
    """Words and whole numbers must be equal. Decimals, whose last digits depend on the processor, must be close."""
    (words, figures), (printed_words, printed_figures) = _parts(shown.removesuffix("…")), _parts(printed)
    same_words = printed_words.startswith(words) if shown.endswith("…") else printed_words == words
    pairs = zip(figures, printed_figures, strict=False)
    return same_words and all(math.isclose(*pair, rel_tol=0.005, abs_tol=0.0005) for pair in pairs)


def _parts(line):
    figures = [float(each) for each in _DECIMAL.findall(line)]
    return " ".join(_BUNDLE_ID.sub("ID", _DECIMAL.sub("#", line)).split()), figures
