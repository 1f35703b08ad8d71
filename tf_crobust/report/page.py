"""One HTML file that needs no network and runs no script."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2

from tf_crobust.evidence.reference import reference_warp
from tf_crobust.report import figures, summary, words
from tf_crobust.results import Results
from tf_crobust.store import files, spool
from tf_crobust.store.ownership import claim_file

_SHOWN = 4


def write_page(models: Mapping[str, Results], path: files.PathLike) -> None:
    """A section for each named result, under a comparison if there are several."""
    sections = [_section(name, found) for name, found in models.items()]
    comparison = summary.side_by_side(models) if len(models) > 1 else None
    page = render("page.html", sections=sections, comparison=comparison)
    files.write_bytes(claim_file(path), page)


def as_html(found: Results) -> str:
    """The bars and the warnings alone, for a notebook."""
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
    attacked = {"clean": found.accuracy["clean"], **found.searched}
    return {
        "name": name,
        "found": found,
        "data": words.data(found),
        "budgets": words.budgets(found.threat),
        "stability": words.STABILITY * (found.measure == "stability"),
        "bars": [
            {
                "title": words.title(threat, found.threat),
                "sentence": words.threat(threat, found.threat),
                "attacked": attacked.get(threat),
                "proved": found.certified.get(threat),
                "is_clean": threat == "clean",
                "withheld": found.withheld.get(f"robust_{threat}"),
            }
            for threat in words.shown_threats(found)
            if threat in {*attacked, *found.certified} or f"robust_{threat}" in found.withheld
        ],
    }


def _section(name: str, found: Results) -> dict[str, Any]:
    exhibits = found.exhibits
    shown = [name for name in found.witnesses if f"{name}_clean" in exhibits]
    return _opening(name, found) | {
        "threats": summary.by_threat(found),
        "outcomes": summary.by_outcome(found),
        "attacks": summary.by_attack(found, words.stage_name),
        "stages": summary.by_stage(found),
        "classes": summary.by_class(found),
        "weakest": summary.weakest_classes(found),
        "takes": [words.curve(name, found) for name in found.curves],
        "curves": figures.curves_by_budget(found),
        "weakness": figures.weakness(exhibits, found.threat),
        "mapped_examples": len(exhibits.get("weakness_examples", ())),
        "galleries": {_gallery_title(found, name): list(_gallery(found, name)) for name in shown},
    }


def _gallery_title(found: Results, name: str) -> str:
    if name.startswith("standard"):
        threat = found.witness_sets[name]["threat"]
        return "Any break" if name == "standard" else f"{words.title(threat, found.threat)} alone"
    return words.stage_name(name)


def _gallery(found: Results, name: str) -> Iterator[dict[str, Any]]:
    witnesses, exhibits = found.witnesses[name], found.exhibits
    for row, clean in enumerate(exhibits[f"{name}_clean"][:_SHOWN]):
        example, transform, image = (spool.read(p, found.exhibited(name)[row]) for p in witnesses)
        label, predicted = found.verdicts["label"][example], exhibits[f"{name}_predicted"][row]
        stored = exhibits.get(f"{name}_moved")
        moved = reference_warp(clean, transform, found.threat) if stored is None else stored[row]
        noise = image - moved
        largest = abs(noise).max()
        confidences = (
            exhibits[f"{name}_confidence"][row] if f"{name}_confidence" in exhibits else ()
        )
        sure = [f", {share:.0%} sure" for share in confidences] or ["", ""]
        answer = "no clear class" if predicted == label else found.class_name(predicted)
        panels = [
            ("Clean", clean, found.class_name(label) + sure[0]),
            ("Moved", moved, words.transform(transform, found.threat)),
            (
                "Noise",
                0.5 + noise / max(2 * largest, 1e-3),
                f"up to {largest:.2g}" if largest > 1e-4 else "no noise",
            ),
            ("Attacked", image, answer + sure[1]),
        ]
        yield {
            "example": example,
            "panels": [(title, figures.picture(pixels), text) for title, pixels, text in panels],
        }
