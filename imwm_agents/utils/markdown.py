"""Markdown in which a user's text stays text."""

import re
from collections.abc import Callable, Iterable, Sequence


def escape_text(value: object) -> str:
    """One line in which no Markdown or HTML takes effect."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!:])", r"\\\1", " ".join(str(value).split()))


def escape_separators(value: object) -> str:
    """Markdown that stays within its table cell."""
    return str(value).replace("|", r"\|")


def format_code_span(text: str) -> str:
    """Format a user's text as a Markdown code span, inside which nothing is markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{' '.join(text.splitlines())}{padding}{fence}"


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], escape: Callable[[object], str] = escape_text
) -> str:
    """:param escape: converts each cell, including the header's."""
    return "\n".join(f"| {' | '.join(map(escape, row))} |" for row in (header, ["---"] * len(header), *rows))
