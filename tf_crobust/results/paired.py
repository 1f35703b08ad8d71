"""Compare two results image by image."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tf_crobust.data.classes import listed
from tf_crobust.results import classes, search
from tf_crobust.results.means import p_value_of_changes
from tf_crobust.results.record import Results

SIGNIFICANCE = 0.05
_SLIGHT = 0.02  # A figure this low has next to nothing to lose.
# Among many classes of so few images some lose most by chance, so only a few such are held to it.
_SMALL_CLASS, _MOST_SMALL_CLASSES, _FEWEST_LOST = 20, 3, 3


class Fall(NamedTuple):
    """The class `name` stood at `before`, and now at `after`: in this figure, or `when_clean`."""

    name: str
    before: float
    after: float
    when_clean: bool = False

    def __str__(self) -> str:
        return (
            f"{self.name} ({self.before:.0%} to {self.after:.0%}{' when clean' * self.when_clean})"
        )


class Change(NamedTuple):
    """How one figure differs between two models on the same images.

    Args:
        gained: the images on which the second does better, and `lost` the first.
        p_value: of the two-sided test that flips each image's change; for verdicts, McNemar's.
        fallen: the classes that clearly fell, whatever the whole did.
    """

    before: float
    after: float
    gained: int
    lost: int
    p_value: float
    fallen: tuple[Fall, ...] = ()

    @classmethod
    def of(cls, before: np.ndarray, after: np.ndarray) -> "Change":
        """From each image's verdict, or its share of right draws."""
        changes = after.astype(float) - before
        counts = int((changes > 0).sum()), int((changes < 0).sum())
        return cls(float(before.mean()), float(after.mean()), *counts, p_value_of_changes(changes))

    @classmethod
    def between(cls, before: Results, after: Results, column: str) -> "Change":
        """Of one figure. Without labels, an image is lost if its answer has changed."""
        same_answer = before.verdicts["label"] == after.verdicts["label"]
        whole = cls.of(before.verdicts[column], after.verdicts[column] * same_answer)
        return whole._replace(fallen=tuple(_fallen(before, after, column)))

    @property
    def outcome(self) -> str:
        """As `overall`, but `worse` if any class clearly fell."""
        return "worse" if self.fallen else self.overall

    @property
    def overall(self) -> str:
        """Over all images: `better`, `worse`, or `unclear` if chance could explain it."""
        if self.p_value >= SIGNIFICANCE:
            return "unclear"
        return "better" if self.after > self.before else "worse"

    @property
    def points(self) -> str:
        """The difference in percentage points, with its sign."""
        return f"{100 * (self.after - self.before):+.1f}".replace("+0.0", "0.0")

    @property
    def verdict(self) -> str:
        """The test's result, in a few words."""
        whole = "too close to call" if self.overall == "unclear" else f"clearly {self.overall}"
        if not self.fallen or self.overall == "worse":
            return whole
        return f"clearly worse for {listed([fall.name for fall in self.fallen])}"

    @property
    def finding(self) -> str:
        """The test's result, in plain words."""
        if not self.fallen:
            return self._overall_finding
        fallen, whole = listed([*map(str, self.fallen)]), self._overall_finding
        return f"Clearly worse for {fallen}. Over all images: {whole[0].lower()}{whole[1:]}"

    @property
    def _overall_finding(self) -> str:
        if not self.gained + self.lost:
            return "No image changed."
        if self.overall == "unclear":
            return f"Too close to call: chance alone could give this (p = {self.p_value:.2f})."
        chance = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        return f"{self.overall.capitalize()}, by more than chance explains ({chance})."


def _fallen(before: Results, after: Results, column: str) -> Iterator[Fall]:
    """A class that fell when clean also counts, unless it clearly rose in this figure.

    Otherwise a model that gives up a class which attacks broke anyway would show a plain gain.
    """
    rows = _tested_classes(before)
    own, clean = (
        {c: (before.verdicts[n][r], after.verdicts[n][r]) for c, r in rows.items()}
        for n in (column, "clean")
    )
    in_figure, when_clean = _clear_falls(own), _clear_falls(clean)
    for label in rows:
        if label in in_figure:
            yield Fall(before.class_name(label), *in_figure[label][:2])
        elif label in when_clean and Change.of(*own[label]).overall != "better":
            yield Fall(before.class_name(label), *when_clean[label][:2], when_clean=True)


def _tested_classes(found: Results) -> dict[int, np.ndarray]:
    """One class is the whole, and without labels the classes are only a model's answers."""
    rows = classes.rows_of(found.verdicts["label"])
    return rows if len(rows) > 1 and found.measure == "accuracy" else {}


def _clear_falls(pairs: dict[int, tuple[np.ndarray, np.ndarray]]) -> dict[int, Change]:
    """Tarone's form of Bonferroni's correction.

    The level is shared only among the classes in which enough images changed to reach it.
    """
    least = np.array([2 * 0.5 ** int((old != new).sum()) for old, new in pairs.values()])
    shared = next(n for n in range(1, len(pairs) + 2) if (least < SIGNIFICANCE / n).sum() <= n)
    changes = {
        label: Change.of(old, new)
        for (label, (old, new)), p_value in zip(pairs.items(), least, strict=True)
        if p_value < SIGNIFICANCE / shared and new.mean() < old.mean()
    }
    return {label: each for label, each in changes.items() if each.p_value < SIGNIFICANCE / shared}


def untestable_falls(before: Results, after: Results, column: str) -> list[Fall]:
    """The rare classes that lost most of their images, which may be too few for the test."""
    small = {c: rows for c, rows in _tested_classes(before).items() if len(rows) < _SMALL_CLASS}
    falls = []
    for label, rows in small.items() if len(small) <= _MOST_SMALL_CLASSES else ():
        old, new = (found.verdicts[column][rows] for found in (before, after))
        if (lost := old.sum() - new.sum()) >= _FEWEST_LOST and lost > len(rows) / 2:
            falls.append(Fall(before.class_name(label), float(old.mean()), float(new.mean())))
    return falls


def hides_any_fall(before: np.ndarray) -> bool:
    """Whether the test would not show even the loss of every image, though that would matter."""
    loss_of_all = Change.of(before, np.zeros_like(before))
    return loss_of_all.before > _SLIGHT and loss_of_all.outcome != "worse"


def differences(first: Results, second: Results) -> list[str]:
    """A phrase for each thing that keeps their figures from being compared."""
    found = []
    if len({each.fingerprints["examples_fingerprint"] for each in (first, second)}) > 1:
        found.append("their images or labels")
    if first.threat != second.threat:
        found.append(f"their budgets ({first.threat} against {second.threat})")
    ours, theirs = (search.described(f.settings, f.attack_version) for f in (first, second))
    return found + [
        f"their {name} ({ours[name]} against {theirs[name]})"
        for name in ours
        if ours[name] != theirs[name]
    ]
