"""Compare result folders: one page, the table in three formats, and the paper's figures."""

from typing import Any

from tf_crobust import results
from tf_crobust.report import comparison_figures, standings, table_files, words
from tf_crobust.report.entries import Group, Sources, read_groups
from tf_crobust.report.page import PAGE, render
from tf_crobust.report.tables import Table
from tf_crobust.store import files, jobs, saving

COMPARISON, CSV, MARKDOWN, LATEX = "report.json", "table.csv", "table.md", "table.tex"
FIGURES = ("figure1.png", "figure2.png", "figure3.png")
PRODUCTS = (PAGE, CSV, MARKDOWN, LATEX, *FIGURES)
_JOB = jobs.JobKind(COMPARISON, compared=(), products=PRODUCTS, shared=True)


def compare(result_dirs: Sources, output_dir: files.PathLike | None = None) -> str:
    """Writes the comparison, over an earlier one but nothing else, and returns its tables as text.

        compare(["runs/all", "runs/study"], "runs/report")
        print(compare({"before": results, "after": other_results}))

    Args:
        result_dirs: folders or `Results`, or a mapping from names to `Results`.
        output_dir: without it, nothing is written.
    """
    groups = read_groups(result_dirs)  # A mistake should leave no folder behind.
    if output_dir is None:
        return table_files.as_text([standings.headline(group) for group in groups])
    jobs.refuse_taken(output_dir, [results.RECORD, saving.RUN_RECORD])
    with jobs.job_folder(_JOB, output_dir, {}) as owned:
        groups = read_groups(result_dirs)
        owned.begin()
        tables = [standings.headline(group) for group in groups]
        owned.write_csv(CSV, *table_files.as_records(tables))
        owned.write_bytes(MARKDOWN, table_files.as_markdown(tables))
        owned.write_bytes(LATEX, table_files.as_latex(tables))
        sections = [_section(group) for group in groups]
        for name, figure in zip(FIGURES, sections[0]["figures"], strict=True):
            if figure and len(groups) == 1:
                owned.write_bytes(name, figure)
            else:
                owned.remove(name)
        page = render("comparison.html", sections=sections, words=standings)
        owned.write_bytes(PAGE, page)
    return table_files.as_text(tables)


def _section(group: Group) -> dict[str, Any]:
    warned: dict[str, list[str]] = {}
    for entry in group.entries:
        for sentence in entry.warnings:
            warned.setdefault(sentence, []).append(entry.name)
    charts = {
        threat: comparison_figures.by_beta(group, threat) for threat in group.sample.threat.threats
    }
    return {
        "group": group,
        "budgets": words.budgets(group.sample.threat),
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
            entry.results.attack_version,
            f"{entry.results.settings['effort']:g}",
        ]
        for entry in group.entries
    ]
    return Table(["Folder", *map(str.capitalize, trained), "Attacks", "Version", "Effort"], rows)
