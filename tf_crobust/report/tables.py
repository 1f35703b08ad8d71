"""A table of results: one DataFrame, written as text, Markdown or LaTeX.

The `table` macro in `parts.html` writes the same frame as HTML.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd

_LATEX = {
    **{sign: rf"\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "ℓ∞": r"$\ell_\infty$",
    "ℓ2": r"$\ell_2$",
    "∪": r"$\cup$",
    "∘": r"$\circ$",
    "β": r"$\beta$",
    "ε": r"$\varepsilon$",
    "±": r"$\pm$",
    "°": r"$^\circ$",
    "–": "--",
    "\n": " ",
}
LATEX_PREAMBLE = r"""% Needs the packages booktabs and graphicx.
\providecommand{\scored}[2]{\begin{tabular}[t]{@{}c@{}}#1\\[-1ex]\tiny#2\end{tabular}}"""


@dataclasses.dataclass(frozen=True)
class Score:
    """A cell that holds an accuracy, its 95% interval and its standard deviation over seeds."""

    accuracy: float
    low: float
    high: float
    spread: float | None = None
    best: bool = False

    @property
    def figure(self) -> str:
        """The accuracy in %, with the spread if there are several seeds."""
        mean = f"{100 * self.accuracy:.1f}"
        return mean if self.spread is None else f"{mean}±{100 * self.spread:.1f}"

    @property
    def span(self) -> str:
        """The interval in %."""
        return f"{100 * self.low:.1f}–{100 * self.high:.1f}"


class Table:
    """Rows under a header. A cell is a `Score`, None for a missing one, or anything printable."""

    def __init__(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        self.frame = pd.DataFrame(rows, columns=header, dtype=object)

    def __len__(self) -> int:
        return len(self.frame)

    def __str__(self) -> str:
        lines = self._lines(str, lambda score: score.figure + ("*" if score.best else " "))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
            for line in lines
        )

    def markdown(self, heading: str) -> str:
        """The table under its heading, with the best scores in bold."""
        header, *rows = self._lines(_escape_markdown, _markdown_score)
        alignment = ["---", *["--:"] * (len(header) - 1)]
        grid = [f"| {' | '.join(line)} |" for line in (header, alignment, *rows)]
        return "\n".join([_escape_markdown(heading), "", *grid])

    def latex(self, caption: str) -> str:
        """A float for a paper. It needs `LATEX_PREAMBLE`."""
        header, *rows = (
            " & ".join(line) + r" \\" for line in self._lines(_escape_latex, _latex_score)
        )
        lines = [
            r"\begin{table*}",
            rf"\caption{{{_escape_latex(caption)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'c' * (self.frame.shape[1] - 2)}r}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table*}",
        ]
        return "\n".join(lines)

    def _lines(self, escape: Callable[[str], str], show: Callable[[Score], str]) -> list[list[str]]:
        def text(cell: Any) -> str:
            if cell is None:
                return ""
            return show(cell) if isinstance(cell, Score) else escape(str(cell))

        return [list(map(text, line)) for line in (self.frame.columns, *self.frame.to_numpy())]


def percent(fraction: float | None) -> str:
    """A fraction as text."""
    return "not searched" if fraction is None else f"{100 * fraction:.2f}%"


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text).replace("\n", " ")


def _escape_latex(text: str) -> str:
    return re.sub("|".join(map(re.escape, _LATEX)), lambda match: _LATEX[match[0]], text)


def _markdown_score(score: Score) -> str:
    figure = f"**{score.figure}**" if score.best else score.figure
    return f"{figure} <sub>{score.span}</sub>"


def _latex_score(score: Score) -> str:
    figure = _escape_latex(score.figure)
    figure = rf"\textbf{{{figure}}}" if score.best else figure
    return rf"\scored{{{figure}}}{{{_escape_latex(score.span)}}}"
