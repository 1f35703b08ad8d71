"""Standings as CSV, Markdown, LaTeX and plain text. Folder names stay text in each."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from tf_crobust.report.standings import LEGEND, UNLIKE_GROUPS, Standings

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


def as_text(tables: Sequence[Standings]) -> str:
    """For a terminal."""
    parts = [textwrap.fill(note, 100) for note in _opening(tables)]
    for table in tables:
        parts += [table.group.heading, str(table.as_table("{figure}*", "{figure} "))]
        parts += [textwrap.fill(note, 100) for note in table.notes]
    warned = sum(bool(entry.warnings) for table in tables for entry in table.group.entries)
    pooled = any(len(row.line.entries) > 1 for table in tables for row in table.rows)
    spread = " ± the standard deviation between seeds" * pooled
    closing = f"Accuracy in %{spread}; * marks the best of a column."
    return "\n\n".join(
        [*parts, closing + f" The page has warnings on {warned} result(s)." * (warned > 0)]
    )


def as_markdown(tables: Sequence[Standings]) -> str:
    """With the best of each column in bold."""

    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text).replace("\n", " ")

    parts = _opening(tables)
    for table in tables:
        header, rows = table.as_table(
            "**{figure}** <sub>{span}</sub>", "{figure} <sub>{span}</sub>"
        )
        lines = [list(map(escaped, header)), ["---", *["--:"] * (len(header) - 1)]]
        lines += [[escaped(title), *rest] for title, *rest in rows]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        parts += [escaped(table.group.heading), grid, *table.notes]
    return "\n\n".join([*parts, LEGEND]) + "\n"


def as_latex(tables: Sequence[Standings]) -> str:
    """As tables for a paper."""

    def escaped(text: str) -> str:
        return re.sub("|".join(map(re.escape, _LATEX)), lambda match: _LATEX[match[0]], text)

    parts = [
        "% Needs the packages booktabs and graphicx.",
        r"\providecommand{\scored}[2]{\begin{tabular}[t]{@{}c@{}}#1\\[-1ex]\tiny#2\end{tabular}}",
    ]
    for table in tables:
        header, rows = table.as_table(
            r"\scored{{\textbf{{{figure}}}}}{{{span}}}", r"\scored{{{figure}}}{{{span}}}"
        )
        lines = [list(map(escaped, header))]
        lines += [
            [escaped(title), *(re.sub("[–±]", lambda sign: _LATEX[sign[0]], cell) for cell in rest)]
            for title, *rest in rows
        ]
        heading, *body = (" & ".join(line) + r" \\" for line in lines)
        caption = " ".join([f"{table.group.heading}.", LEGEND, *_opening(tables), *table.notes])
        parts += [
            r"\begin{table*}",
            rf"\caption{{{escaped(caption)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'c' * (len(header) - 2)}r}}",
            *(r"\toprule", heading, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table*}",
        ]
    return "\n".join(parts) + "\n"


def as_records(tables: Sequence[Standings]) -> tuple[list[str], list[dict[str, Any]]]:
    """The columns and rows of the CSV."""
    records = []
    for table in tables:
        found = table.group.sample
        for row in table.rows:
            cells = {
                name: cell for name, cell in zip(table.columns, row.cells, strict=True) if cell
            }
            record = {
                "model": row.line.title,
                "defense": row.line.defense,
                "beta": row.line.beta,
                "seeds": len(row.line.entries),
                "training_seconds": row.seconds,
                **vars(found.threat),
                "num_examples": found.num_examples,
                "examples_fingerprint": found.fingerprints["examples_fingerprint"],
                "attack_version": row.line.entries[0].results.attack_version,
                "best_in": " ".join(name for name, cell in cells.items() if cell.best),
            }
            for name, cell in cells.items():
                record[name] = round(cell.accuracy, 6)
                record |= {f"{name}_low": round(cell.low, 6), f"{name}_high": round(cell.high, 6)}
                if cell.spread is not None:
                    record[f"{name}_spread"] = round(cell.spread, 6)
            records.append(record)
    return list(dict.fromkeys(name for record in records for name in record)), records


def _opening(tables: Sequence[Standings]) -> list[str]:
    return [UNLIKE_GROUPS] if len(tables) > 1 else []
