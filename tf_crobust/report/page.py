"""One HTML file that needs no network and runs no script."""

import base64
from collections.abc import Mapping
from typing import Any

import jinja2

from tf_crobust.findings import Severity
from tf_crobust.report import figures, headline, summary, words
from tf_crobust.report.gallery import gallery
from tf_crobust.results import Results
from tf_crobust.store import files
from tf_crobust.store.ownership import claim_file

# A table of more classes, and any other note, is among the details.
_FEW_CLASSES, _NOTES_FOR_ALL = 12, ("other_classes", "training_images_left_out", "assumed_classes")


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


def _section(name: str, found: Results, seen: set[bytes]) -> dict[str, Any]:
    classes, (causes, harmless) = summary.by_class(found), summary.by_cause(found)
    notes = [finding for finding in found.findings if finding.severity is Severity.NOTE]
    return _opening(name, found) | {
        "causes": causes,
        "harmless": harmless,
        "gallery": gallery(found, seen),
        "takes": [words.curve(name, found) for name in found.curves],
        "curves": figures.curves_by_budget(found),
        "classes": classes,
        "has_few_classes": len(classes) <= _FEW_CLASSES,
        "weakest": summary.weakest_classes(found) if len(classes) > 2 else None,
        "technical": [finding for finding in notes if finding.kind not in _NOTES_FOR_ALL],
        "outcomes": summary.by_outcome(found),
        "attacks": summary.by_attack(found, words.stage_name),
        "weakness": figures.weakness(found.exhibits, found.threat),
        "mapped_examples": len(found.exhibits.get("weakness_examples", ())),
        "stages": summary.by_stage(found),
    }
