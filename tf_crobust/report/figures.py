"""Charts and pictures, as the bytes of PNG files."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter
from PIL import Image

from tf_crobust.threat import ThreatModel

BLUE, ORANGE = "#2463a8", "#d1620a"
_AXIS_NAMES = {"epsilon": ("ε", "ℓ∞ accuracy"), "rotation": ("Largest rotation (°)", "RT accuracy")}
_THUMBNAIL_SIDE = 224


def canvas(panels: int, height: float = 3.2) -> tuple[Figure, Any]:
    figure = Figure(figsize=(4.4 * panels, height), dpi=130, layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()


def _percent_scale(panel: Any) -> None:
    panel.set_ylim(-0.02, 1.02)
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.grid(axis="y", alpha=0.3)


def curves(points: Mapping[str, Mapping[str, Sequence[float]]]) -> bytes:
    figure, axes = canvas(len(points))
    for panel, (name, curve) in zip(axes, points.items(), strict=True):
        panel.plot(curve["budget"], curve["accuracy"], "o-", color=BLUE)
        panel.set(xlabel=_AXIS_NAMES[name][0], ylabel=_AXIS_NAMES[name][1])
        _percent_scale(panel)
    return png(figure)


def breaking_transforms(transforms: np.ndarray, threat: ThreatModel) -> bytes:
    """How the witnesses' rotations and shifts are spread."""
    figure, (angles, shifts) = canvas(2)
    turn, reach = threat.max_rotation or 1.0, threat.max_translation or 1.0
    angles.hist(
        transforms[:, 0], np.linspace(-turn, turn, 12 + 1) * 12 / 11, color=BLUE, rwidth=0.9
    )
    angles.set(xlabel="Rotation (°, counter-clockwise)", ylabel="Breaks")
    angles.yaxis.set_major_locator(MaxNLocator(integer=True))
    edges = np.linspace(-reach, reach, 5 + 1) * 5 / 4
    mesh = shifts.hist2d(transforms[:, 1], transforms[:, 2], [edges, edges], cmap="Blues", vmin=0)[
        3
    ]
    shifts.set(xlabel="Shift right (px)", ylabel="Shift down (px)", aspect="equal")
    shifts.invert_yaxis()
    figure.colorbar(mesh, label="Breaks", ticks=MaxNLocator(integer=True))
    return png(figure)


def trade_off(
    betas: Sequence[float], clean: Sequence[float], robust: Sequence[float], threat: str
) -> bytes:
    """Both accuracies against β, and one against the other."""
    figure, (by_beta, against) = canvas(2)
    by_beta.plot(betas, clean, "o", color=BLUE, label="clean")
    by_beta.plot(betas, robust, "s", color=ORANGE, label=threat)
    by_beta.set(xscale="log", xlabel="β", ylabel="Validation accuracy")
    ticks = [2.0**power for power in range(-10, 21) if min(betas) <= 2.0**power <= max(betas)]
    ticks = ticks[:: 1 + len(ticks) // 8] if len(ticks) > 1 else sorted({min(betas), max(betas)})
    by_beta.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    by_beta.xaxis.set_minor_formatter(NullFormatter())
    by_beta.legend()
    _percent_scale(by_beta)
    against.plot(clean, robust, "o", color=ORANGE)
    for beta, *point in zip(betas, clean, robust, strict=True):
        against.annotate(f"β = {beta:g}", point, (4, 4), textcoords="offset points", fontsize=8)
    against.set(xlabel="Clean accuracy", ylabel=f"{threat} accuracy")
    against.margins(0.2)
    against.locator_params(nbins=5)
    for axis in (against.xaxis, against.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return png(figure)


def by_swaps(swaps: Sequence[int], lines: Mapping[str, Sequence[float]], chance_from: int) -> bytes:
    """The theorem's figure: accuracy against the number of places that RT reaches."""
    figure, [panel] = canvas(1)
    figure.set_size_inches(6.4, 3.8)
    for (title, accuracy), marker in zip(lines.items(), "X^vDo", strict=True):
        panel.plot(
            swaps, accuracy, marker=marker, markersize=9 if marker == "X" else 4, label=title
        )
    if chance_from <= max(swaps):
        bound = [max(chance_from, min(swaps)), max(swaps)]
        panel.fill_between(bound, 0, 0.5, color="0.9", label="the theorem's bound\non composition")
    panel.set_xscale("symlog", linthresh=2, base=2, linscale=1)
    ticks = swaps[:: 1 + len(swaps) // 12]
    panel.set_xticks(ticks, map(str, ticks))
    panel.set(
        xlabel="N, the places that RT reaches", ylabel="Best accuracy of the five classifiers"
    )
    panel.minorticks_off()
    _percent_scale(panel)
    figure.legend(loc="outside right center", frameon=False)
    return png(figure)


def picture(image: np.ndarray) -> bytes:
    pixels = np.round(255 * image).astype(np.uint8)
    shown = Image.fromarray(pixels[..., :3] if image.shape[2] >= 3 else pixels[..., 0])
    shown.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    content = io.BytesIO()
    shown.save(content, "PNG")
    return content.getvalue()
