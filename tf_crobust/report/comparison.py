"""Compare result folders: one page, the table in three formats, and the paper's figures."""

import os
from typing import Any

from tf_crobust import results
from tf_crobust.report import changes, comparison_figures, ranking, words
from tf_crobust.report.entries import Group, Sources, read_groups
from tf_crobust.report.page import render
from tf_crobust.report.tables import Table
from tf_crobust.results import COMPARISON, PAGE
from tf_crobust.store import files, jobs, saving

CSV, MARKDOWN, LATEX = "table.csv", "table.md", "table.tex"
FIGURES = ("figure1.png", "figure2.png", "figure3.png")
PRODUCTS = (PAGE, CSV, MARKDOWN, LATEX, *FIGURES)
_JOB = jobs.JobKind(COMPARISON, compared=(), products=PRODUCTS, shared=True)


def compare(result_dirs: Sources, output_dir: files.PathLike | None = None) -> str:
    """Compares results, and returns the tables as text. It overwrites only an earlier comparison.

        compare(["runs/all", "runs/study"], "runs/report")
        print(compare({"before": results, "after": other_results}))

    Args:
        result_dirs: folders or `Results`, or a mapping from names to either. The others are
            compared with the first, image by image.
        output_dir: without it, nothing is written.
    """
    groups = read_groups(result_dirs)  # A mistake should leave no folder behind.
    if output_dir is None:
        return _as_text(groups)
    jobs.refuse_taken(output_dir, [results.RECORD, saving.RUN_RECORD])
    with jobs.job_folder(_JOB, output_dir, {}) as owned:
        groups = read_groups(result_dirs)
        owned.begin()
        owned.write_csv(CSV, *ranking.as_records(groups))
        owned.write_bytes(MARKDOWN, ranking.as_markdown(groups))
        owned.write_bytes(LATEX, ranking.as_latex(groups))
        sections = [_section(group) for group in groups]
        for name, figure in zip(FIGURES, sections[0]["figures"], strict=True):
            if figure and len(groups) == 1:
                owned.write_bytes(name, figure)
            else:
                owned.remove(name)
        page = render("comparison.html", sections=sections, words=ranking)
        owned.write_bytes(PAGE, page)
    return _as_text(groups)


def _as_text(groups: list[Group]) -> str:
    pairs = [pair.as_text() for group in groups for pair in changes.pairs(group)]
    return "\n\n".join([ranking.as_text(groups), *pairs])


def _section(group: Group) -> dict[str, Any]:
    charts = {
        threat: comparison_figures.by_beta(group, threat) for threat in group.sample.threat.threats
    }
    return {
        "group": group,
        "budgets": words.budgets(group.sample.threat),
        "threats": ranking.by_threat(group),
        "attacks": ranking.by_attack(group),
        "pairs": changes.pairs(group),
        "curves": changes.overlaid_curves(group),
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
            *(os.path.basename(str(entry.training.get(name, ""))) for name in trained),
            "standard" if "standard" in entry.results.witness_sets else "named",
            entry.results.attack_version,
            f"{entry.results.settings['effort']:g}",
        ]
        for entry in group.entries
    ]
    return Table(["Folder", *map(str.capitalize, trained), "Attacks", "Version", "Effort"], rows)
