"""Compare result folders: one page, the table in three formats, and the paper's figures."""

from collections.abc import Sequence
from typing import Any

from tf_crobust import files, folders, results, saving
from tf_crobust.report import comparison_figures, standings, table_files
from tf_crobust.report.entries import Group, read_groups
from tf_crobust.report.page import PAGE, render
from tf_crobust.report.tables import Table
from tf_crobust.threat import THREATS

RECORD, CSV, MARKDOWN, LATEX = "report.json", "table.csv", "table.md", "table.tex"
FIGURES = ("figure1.png", "figure2.png", "figure3.png")
PRODUCTS = (PAGE, CSV, MARKDOWN, LATEX, *FIGURES)


def compare(result_dirs: Sequence[files.PathLike], output_dir: files.PathLike) -> str:
    """Writes the comparison, over an earlier one but nothing else, and returns its tables as text.

    compare(["runs/all", "runs/study"], "runs/report")
    """
    read_groups(result_dirs)  # A mistake should leave no folder behind.
    with folders.locked(output_dir, wait=True):
        groups = read_groups(result_dirs)
        record = {"format": 1}
        folders.refuse_taken(output_dir, [results.RECORD, saving.RUN_RECORD])
        if not folders.holds_same_job(output_dir, RECORD, record, (), PRODUCTS):
            files.write_json(files.join(output_dir, RECORD), record)
        tables = [standings.headline(group) for group in groups]
        files.write_csv(files.join(output_dir, CSV), *table_files.as_records(tables))
        files.write_bytes(files.join(output_dir, MARKDOWN), table_files.as_markdown(tables))
        files.write_bytes(files.join(output_dir, LATEX), table_files.as_latex(tables))
        sections = [_section(group) for group in groups]
        for name, figure in zip(FIGURES, sections[0]["figures"], strict=True):
            if figure and len(groups) == 1:
                files.write_bytes(files.join(output_dir, name), figure)
            else:
                files.remove(files.join(output_dir, name))
        page = render("comparison.html", sections=sections, words=standings)
        files.write_bytes(files.join(output_dir, PAGE), page)
    return table_files.as_text(tables)


def _section(group: Group) -> dict[str, Any]:
    warned: dict[str, list[str]] = {}
    for entry in group.entries:
        for sentence in entry.results.warnings:
            warned.setdefault(sentence, []).append(entry.name)
    charts = {threat: comparison_figures.by_beta(group, threat) for threat in THREATS}
    return {
        "group": group,
        "warnings": warned,
        "threats": standings.by_threat(group),
        "attacks": standings.by_attack(group),
        "by_beta": {threat: chart for threat, chart in charts.items() if chart},
        "figures": [
            comparison_figures.specimens(group),
            comparison_figures.stability(group, with_noise=False),
            comparison_figures.stability(group, with_noise=True),
        ],
        "sources": _sources(group),
    }


def _sources(group: Group) -> Table:
    trained = ("network", "recipe", "epochs", "precision", "seed")
    rows = [
        [
            entry.name,
            *(entry.training.get(name, "") for name in trained),
            "standard" if "standard" in entry.results.witness_sets else "named",
            f"{entry.results.settings['effort']:g}",
        ]
        for entry in group.entries
    ]
    return Table(["Folder", *map(str.capitalize, trained), "Attacks", "Effort"], rows)
