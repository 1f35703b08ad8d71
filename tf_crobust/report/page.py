"""One HTML file that needs no network and runs no script."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
import numpy as np

from tf_crobust import files
from tf_crobust.attacks.witnesses import merge
from tf_crobust.report import figures, tables
from tf_crobust.results import Results
from tf_crobust.store.ownership import claim_file

PAGE = "report.html"


def write_page(models: Mapping[str, Results], path: files.PathLike) -> None:
    """A section for each named result, under a comparison if there are several."""
    sections = [_section(name, found) for name, found in models.items()]
    comparison = tables.comparison(models) if len(models) > 1 else None
    page = render("page.html", sections=sections, comparison=comparison)
    files.write_bytes(claim_file(path), page)


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["data_url"] = _data_url
    return environment.get_template(template).render(values)


def _data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _section(name: str, found: Results) -> dict[str, Any]:
    return {
        "name": name,
        "found": found,
        "threats": tables.by_threat(found),
        "outcomes": tables.by_outcome(found),
        "attacks": tables.by_attack(found),
        "stages": tables.by_stage(found),
        "classes": tables.by_class(found),
        "curves": figures.curves(found.curves) if found.curves else None,
        "transforms": _transforms(found),
        "galleries": {name: list(_gallery(found, name)) for name in _shown_sets(found)},
    }


def _shown_sets(found: Results) -> list[str]:
    return [name for name in found.witnesses if f"{name}_clean" in found.exhibits]


def _transforms(found: Results) -> bytes | None:
    """Each example's first witness that has a warp."""
    parts = [found.witnesses[name] for name in _shown_sets(found)]
    # Without their pixels, which may run to gigabytes.
    bare = [part._replace(image=part.transform[:, :0]) for part in parts]
    warped = merge([part.take(np.any(part.transform, axis=1)) for part in bare], [0]).transform
    return figures.breaking_transforms(warped, found.threat) if len(warped) else None


def _gallery(found: Results, name: str) -> Iterator[dict[str, Any]]:
    shown = found.exhibits[f"{name}_clean"], found.exhibits[f"{name}_predicted"]
    for clean, predicted, example, transform, image in zip(
        *shown, *found.witnesses[name], strict=False
    ):
        label = found.verdicts["label"][example]
        yield {
            "example": example,
            "clean": figures.picture(clean),
            "attacked": figures.picture(image),
            "label": tables.class_name(found, label),
            "predicted": "no clear class"
            if predicted == label
            else tables.class_name(found, predicted),
            "warp": "{:+.0f}°, {:+.1f}, {:+.1f} px".format(*transform)
            if transform.any()
            else "no warp",
        }
