"""The paper's three figures, and accuracy by β, for a group of results."""

import textwrap
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tf_crobust.report import figures
from tf_crobust.report.entries import DEFENSE_NAMES, Group, Line
from tf_crobust.report.words import THREAT_NAMES
from tf_crobust.results.stability import Stability

_COLOURS = ("#6b7280", "#2463a8", "#1b8a5a", "#8e5bb5", "#c9a100", "#d1420a", "#111827", "#0e9aa7")
_STYLES = {
    defense: {"color": colour, "marker": marker}
    for defense, colour, marker in zip(DEFENSE_NAMES, _COLOURS, "X^vDsoP*", strict=True)
}
_FORMS = ("Clean", "ℓ∞", "RT", "Composition")
_LONGEST_CLASS_NAME = 14
# A chart of fewer models says no more than the table.
_FEWEST_POINTS = 3


def specimens(group: Group) -> bytes | None:
    """Figure 1, of the model that does best under composition."""
    probed = _probed(group)
    if not probed:
        return None
    line, probe = max(probed, key=lambda pair: pair[0].mean("robust_composition") or 0)
    count = len(probe.specimens)
    figure = Figure(figsize=(5.6, 1.55 * count + 0.6), dpi=130, layout="constrained")
    figure.suptitle(line.label, fontsize=11)
    panels = figure.subplots(count, len(_FORMS), squeeze=False)
    for row, label in enumerate(probe.specimen_labels):
        for column, panel in enumerate(panels[row]):
            image, predicted = probe.specimens[row, column], probe.specimen_predictions[row, column]
            pixels = image[..., :3] if image.shape[2] >= 3 else image[..., 0]
            panel.imshow(pixels, "gray", vmin=0, vmax=255, interpolation="nearest")
            panel.set(xticks=[], yticks=[], title="" if row else _FORMS[column])
            name = group.sample.class_name(predicted)[:_LONGEST_CLASS_NAME]
            right = predicted == label
            panel.set_xlabel(
                name if right else f"{name} (wrong)",
                color="black" if right else figures.ORANGE,
                parse_math=False,
            )
    return figures.png(figure)


def stability(group: Group, with_noise: bool) -> bytes | None:
    """Figure 2, or with noise Figure 3."""
    probed = _probed(group)
    if not probed:
        return None
    figure, panels = figures.canvas(2, height=3.9)
    for line, probe in probed:
        strength, distances = probe.by_strength()
        for panel, distance in zip(panels, distances[int(with_noise)], strict=True):
            panel.plot(strength, distance, markersize=3.5, label=line.label, **_style(line))
    for panel, name in zip(panels, ("‖f(x) − f(x′)‖₂", "‖f(x) − f(x′)‖₂ / ‖f(x)‖₂"), strict=True):
        panel.set(xlabel="|θ| + |dx| + |dy|", ylabel=f"Median {name}", ylim=(0, None))
        panel.grid(axis="y", alpha=0.3)
    _legend(figure, panels[0])
    return figures.png(figure)


def by_beta(group: Group, threat: str) -> bytes | None:
    """Clean against robust accuracy, with a path through each defence's values of β."""
    column = f"robust_{threat}"
    lines = [line for line in group.lines if line.accuracies(column)]
    if (
        sum(line.beta is not None for line in lines) < _FEWEST_POINTS
        or group.sample.measure != "accuracy"
    ):
        return None
    figure, [panel] = figures.canvas(1, height=3.9)
    for title in dict.fromkeys(line.title for line in lines):
        path = [line for line in lines if line.title == title]
        points = [(line.mean("clean"), line.mean(column)) for line in path]
        panel.plot(*zip(*points, strict=True), linewidth=1, label=title, **_style(path[0]))
        for line, point in zip(path, points, strict=True):
            if line.beta is not None:
                style = {"fontsize": 8, "color": _style(line).get("color")}
                panel.annotate(f"{line.beta:g}", point, (4, 4), textcoords="offset points", **style)
    panel.set(xlabel="Clean accuracy", ylabel=f"Worst {THREAT_NAMES[threat]} accuracy")
    panel.margins(0.1)
    panel.locator_params(nbins=5)
    panel.grid(alpha=0.3)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    _legend(figure, panel)
    return figures.png(figure)


def _probed(group: Group) -> list[tuple[Line, Stability]]:
    """For each defence, the line of highest β whose stability was measured."""
    probed = {
        line.title: (line, entry.stability)
        for line in group.lines
        for entry in reversed(line.entries)
        if entry.stability
    }
    return list(probed.values())


def _style(line: Line) -> dict[str, Any]:
    """A defence's own colour and marker. Any other line takes Matplotlib's next colour."""
    plain = line.defense and line.title == DEFENSE_NAMES.get(line.defense)
    return _STYLES[str(line.defense)] if plain else {"marker": "o"}


def _legend(figure: Figure, panel: Any) -> None:
    handles, labels = panel.get_legend_handles_labels()
    labels = [textwrap.fill(label, 24).replace("$", r"\$") for label in labels]
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False, fontsize=8.5)
