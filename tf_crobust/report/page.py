"""One HTML file that needs no network and runs no script."""

import base64
from collections.abc import Mapping
from typing import Any

import jinja2

from tf_crobust.findings import Severity
from tf_crobust.report import figures, headline, summary, words
from tf_crobust.report.gallery import gallery
from tf_crobust.report.tables import Table
from tf_crobust.results import AT_RANDOM, Results
from tf_crobust.store import files
from tf_crobust.store.ownership import claim_file

# A table of more classes, and any other note, is among the details.
_FEW_CLASSES, _MOST_CLASSES = 12, 100
_NOTES_FOR_ALL = ("other_classes", "training_images_left_out", "assumed_classes")


def write_page(models: Mapping[str, Results], path: files.PathLike) -> None:
    """A section for each named result, under a comparison if there are several."""
    seen: set[bytes] = set()
    sections = [_section(name, found, seen) for name, found in models.items()]
    comparison = summary.side_by_side(models) if len(models) > 1 else None
    page = render("page.html", sections=sections, comparison=comparison)
    files.write_bytes(claim_file(path), page)


def as_html(found: Results) -> str:
    """The opening, the warnings and the bars alone, for a notebook."""
    return render("notebook.html", section=_opening(found.model_name, found))


def render(template: str, **values: Any) -> str:
    """A template of this package, filled in. All text is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["data_url"] = _data_url
    return environment.get_template(template).render(values)


def _data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _opening(name: str, found: Results) -> dict[str, Any]:
    notes = [finding.text for finding in found.findings if finding.kind in _NOTES_FOR_ALL]
    return {
        "name": name,
        "found": found,
        "headline": headline.sentences(found),
        "data": words.data(found),
        "budgets": words.budgets(found.threat),
        "rules": words.rules(found),
        "stability": words.STABILITY * (found.measure == "stability"),
        "bars": [bar for name in words.shown_threats(found) if (bar := _bar(found, name))],
        "notes": [*filter(None, [headline.curves_to_try(found)]), *notes],
    }


def _bar(found: Results, name: str) -> dict[str, Any] | None:
    is_attacked, figures = name in words.THREAT_NAMES, found.figures
    column, proved = f"robust_{name}" if is_attacked else name, f"certified_{name}"
    if not {column, proved} & {*figures, *found.withheld}:
        return None
    return {
        "title": words.title(name, found.threat),
        "sentence": words.threat(name, found),
        "measured": figures.get(column),
        "span": summary.span_of(found, column),
        "proved": figures.get(proved),
        "proved_span": summary.span_of(found, proved),
        "is_attacked": is_attacked,
        "withheld": found.withheld.get(column),
    }


def _main_figures_by_class(found: Results, keys: list[str]) -> Table | None:
    """With no change, at random and under the widest threat."""
    worst = [key for key in keys if key.startswith("robust_")][-1:]
    titles = {"clean": "No change", AT_RANDOM: "At random"} | dict.fromkeys(worst, "At worst")
    if not (shown := [key for key in titles if key in keys]):
        return None
    table = summary.by_class(found, shown, _FEW_CLASSES)
    table.frame.columns = ["Class", "Images", *(titles[key] for key in shown)]
    return table


def _section(name: str, found: Results, seen: set[bytes]) -> dict[str, Any]:
    keys, classes = summary.class_figures(found), len(set(found.verdicts["label"].tolist()))
    notes = [finding for finding in found.findings if finding.severity is Severity.NOTE]
    return _opening(name, found) | {
        "causes": summary.by_cause(found),
        "gallery": gallery(found, seen),
        "takes": [words.curve(name, found) for name in found.curves],
        "curves": figures.curves_by_budget(found),
        "few_classes": _main_figures_by_class(found, keys) if classes <= _FEW_CLASSES else None,
        "weakest": summary.weakest_classes(found) if classes > 2 else None,
        "classes": keys and summary.by_class(found, keys, _MOST_CLASSES),
        "technical": [finding for finding in notes if finding.kind not in _NOTES_FOR_ALL],
        "outcomes": summary.by_outcome(found),
        "attacks": summary.by_attack(found, words.stage_name),
        "weakness": figures.weakness(found.exhibits, found.threat),
        "mapped_examples": len(found.exhibits.get("weakness_examples", ())),
        "stages": summary.by_stage(found),
    }
