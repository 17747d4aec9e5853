"""Shows lines and tables as text, and as HTML in a notebook."""

import abc
import html
from collections.abc import Sequence
from typing import Any

# Its first row is the heading.
Table = list[Sequence[str]]


class Report(abc.ABC):
    @abc.abstractmethod
    def _parts(self) -> list[str | Table]: ...

    def __str__(self) -> str:
        return "\n".join(p if isinstance(p, str) else _as_text(p) for p in self._parts())

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return "".join(
            _tagged("div", [part]) if isinstance(part, str) else _as_html(part)
            for part in self._parts()
        )


def _as_text(table: Table) -> str:
    first, *widths = (max(map(len, column)) + 2 for column in zip(*table, strict=True))
    return "".join(
        "\n" + name.ljust(first) + "".join(map(str.rjust, cells, widths)) for name, *cells in table
    )


def _as_html(table: Table) -> str:
    rows = "".join(f"<tr>{_tagged('td', row)}</tr>" for row in table[1:])
    return f"<table><thead><tr>{_tagged('th', table[0])}</tr></thead><tbody>{rows}</tbody></table>"


def _tagged(tag: str, texts: Sequence[str]) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)
