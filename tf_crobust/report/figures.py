"""Charts and pictures, as the bytes of PNG files."""

import io
import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter
from PIL import Image

from tf_crobust.report import words
from tf_crobust.results import AT_RANDOM, Results
from tf_crobust.threat import ThreatModel

BLUE, ORANGE = "#2463a8", "#d1620a"
PALE_BLUE = "#a9c8ec"
COLOURS = (BLUE, ORANGE, "#1b8a5a", "#8e5bb5", "#c9a100", "#111827", "#0e9aa7")
_THUMBNAIL_SIDE = 224


def canvas(panels: int, height: float = 3.2) -> tuple[Figure, Any]:
    """A figure of so many panels in a row, and their axes."""
    figure = Figure(figsize=(4.4 * panels, height), dpi=130, layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def png(figure: Figure) -> bytes:
    """The figure as a file's bytes."""
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()


def _percent_scale(panel: Any) -> None:
    panel.set_ylim(-0.02, 1.02)
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.grid(axis="y", alpha=0.3)


def overview(found: Results) -> Figure:
    """A bar for each threat, proved and under attack, and any curves beside it."""
    figure, [bars, *others] = canvas(1 + len(_curve_panels(found)))
    figure.set_figwidth(figure.get_figwidth() + 2)
    standing = {"clean": found.accuracy["clean"], **found.certified, **found.searched}
    standing |= {AT_RANDOM: found.random_accuracy} if found.random else {}
    names = [name for name in words.shown_threats(found) if name in standing]
    titles = [words.title(name, found.threat) for name in names]
    drawn = bars.barh(
        titles, [standing[name] for name in names], color=PALE_BLUE, label="Under attack"
    )
    bars.bar_label(drawn, fmt="{:.1%}", padding=3)
    if found.certified:
        bars.barh(
            titles, [found.certified.get(name, 0) for name in names], color=BLUE, label="Proved"
        )
        figure.legend(
            *bars.get_legend_handles_labels(), loc="outside upper left", ncols=2, frameon=False
        )
    bars.set(xlim=(0, 1.18), xticks=np.linspace(0, 1, 5), xlabel=found.measure.capitalize())
    bars.xaxis.set_major_formatter(PercentFormatter(1))
    bars.invert_yaxis()
    for panel, budget in zip(others, _curve_panels(found), strict=True):
        _draw_curves(panel, {"": found}, _curves_of(found, budget))
    return figure


def curves_by_budget(found: Results) -> list[bytes]:
    """The figure against each budget that was varied."""
    return [curves({"": found}, _curves_of(found, budget)) for budget in _curve_panels(found)]


def curves(models: Mapping[str, Results], names: Sequence[str]) -> bytes:
    """These curves of these models, on one chart."""
    figure, [panel] = canvas(1)
    _draw_curves(panel, models, names)
    return png(figure)


def _curve_panels(found: Results) -> list[str]:
    return [name for name in found.threat.budget_names if _curves_of(found, name)]


def _curves_of(found: Results, budget: str) -> list[str]:
    return [name for name in (budget, f"{budget}_composition") if name in found.curves]


def _draw_curves(panel: Any, models: Mapping[str, Results], names: Sequence[str]) -> None:
    labels, colours = [], itertools.cycle(COLOURS)
    for (model, found), name in itertools.product(models.items(), names):
        curve, colour = found.curves[name], next(colours)
        alongside = words.alongside(name, found.threat).capitalize()
        labels.append(textwrap.fill(model or alongside, 42).replace("$", r"\$"))
        marker = "" if "median" in curve else "o"
        panel.plot(curve["budget"], curve["accuracy"], color=colour, marker=marker)
    budget = names[0].removesuffix("_composition")
    if budget == "epsilon":
        panel.set_xlabel("Noise budget ε")
    else:
        panel.set_xlabel(f"Limit of {words.noun(budget, found.threat)}")
        panel.xaxis.set_major_formatter(lambda at, _: words.amount(budget, at, found.threat))
    panel.set_ylabel(found.measure.capitalize())
    panel.set_title(textwrap.fill(alongside, 52) if model else "", fontsize=9)
    panel.legend(panel.lines, labels, loc="best", fontsize=8)
    panel.locator_params(axis="x", nbins=5)
    _percent_scale(panel)


def weakness(exhibits: Mapping[str, np.ndarray], threat: ThreatModel) -> list[bytes]:
    """The true class's lead along each parameter alone, and at each pure shift."""
    if "weakness_margin" not in exhibits:
        return []
    charts, label = [], "Mean lead over the next class"
    transforms, rows = np.unique(exhibits["weakness_transforms"], axis=0, return_index=True)
    lead = -exhibits["weakness_margin"][rows]
    is_shift = ~np.delete(transforms, [1, 2], axis=1).any(axis=1)
    titles = [title for family in threat.built_in for title in family.labels.values()]
    for axis, title in enumerate([*titles, *threat.own_limits]):
        is_alone = ~np.delete(transforms, axis, axis=1).any(axis=1)
        if axis not in (1, 2) and is_alone.sum() > 1:
            figure, [panel] = canvas(1)
            panel.plot(transforms[is_alone, axis], lead[is_alone], "o-", color=BLUE)
            panel.set(xlabel=title, ylabel=label)
            panel.locator_params(axis="x", nbins=6)
            # On one scale, the parameter that does most harm stands out.
            panel.update_datalim([(0, lead.min()), (0, lead.max())])
            charts.append(png(figure))
    if is_shift.sum() > 1:
        figure, [panel] = canvas(1)
        shifts = np.unique(transforms[:, 1])
        mesh = panel.pcolormesh(
            shifts, shifts, lead[is_shift].reshape(len(shifts), -1).T, cmap="Oranges_r"
        )
        panel.set(xlabel="Shift right (px)", ylabel="Shift down (px)", aspect="equal")
        panel.invert_yaxis()
        figure.colorbar(mesh, label=label)
        charts.append(png(figure))
    return charts


def trade_off(
    betas: Sequence[float], clean: Sequence[float], robust: Sequence[float], threat: str
) -> bytes:
    """Both accuracies against β, and one against the other."""
    figure, (by_beta, against) = canvas(2)
    by_beta.plot(betas, clean, "o", color=BLUE, label="clean")
    by_beta.plot(betas, robust, "s", color=ORANGE, label=threat)
    by_beta.set(xscale="log", xlabel="β", ylabel="Validation accuracy")
    ticks = [2.0**power for power in range(-10, 21) if min(betas) <= 2.0**power <= max(betas)]
    ticks = ticks[:: 1 + len(ticks) // 8] if len(ticks) > 2 else sorted({min(betas), max(betas)})
    by_beta.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    by_beta.xaxis.set_minor_formatter(NullFormatter())
    by_beta.legend()
    _percent_scale(by_beta)
    against.plot(clean, robust, "o", color=ORANGE)
    for beta, *point in zip(betas, clean, robust, strict=True):
        against.annotate(f"β = {beta:g}", point, (4, 4), textcoords="offset points", fontsize=8)
    against.set(xlabel="Clean accuracy", ylabel=f"Accuracy under {threat}")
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
    """An image of floats, made small enough for the page."""
    pixels = np.round(255 * image).astype(np.uint8)
    shown = Image.fromarray(pixels[..., :3] if image.shape[2] >= 3 else pixels[..., 0])
    shown.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    content = io.BytesIO()
    shown.save(content, "PNG")
    return content.getvalue()
