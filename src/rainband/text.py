"""Counts, durations and tables, and users' text made safe to print."""

import re
from collections.abc import Mapping, Sequence

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
# Every control character but tab and newline, and those that reorder the text around them.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def encodable(text: str) -> str:
    """Spells out the surrogates that stand for a file name's stray bytes, which UTF-8 refuses."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Drops colours and cursor movements, and spells out any other control character."""
    text = _ESCAPE_SEQUENCE.sub("", encodable(text)).replace("\r\n", "\n")
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def abridged(text: str, width: int = 60) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def both_ends(text: str, most: int) -> str:
    """Leaves out the middle of one that is too long."""
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-(most // 2) :]}"


def counted(number: int, noun: str, ending: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def listed(names: Sequence[str], most: int = 4, word: str = "and") -> str:
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} others"]
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, whole = divmod(round(seconds), 60)
    return f"{minutes} min {whole} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def measurements(values: Mapping[str, float]) -> str:
    names = sorted(values, key=lambda name: (name != "loss", name))
    return ", ".join(f"{name} {values[name]:.4g}" for name in names)


def node_state(has_work: bool, takes_work: bool) -> str:
    if takes_work:
        return "busy" if has_work else "idle"
    return "draining" if has_work else "drained"


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Not rich's, which pads the ends of lines and is a hundred times slower."""
    lines = [[" ".join(printable(cell).split()) for cell in line] for line in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
