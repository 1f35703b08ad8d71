"""Put the paper's claims to a study, by tests over images and over seeds. Prints Markdown."""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from benchmarks.keep_rows import ARRAYS

LEVEL = 0.05
# A measure of a row, as "DEFENCE[-betaB] MEASURE".
Measure = str


class Claim(NamedTuple):
    """It holds if the first measure of each pair is the higher. With `level`, if none is."""

    text: str
    pairs: list[tuple[Measure, Measure]]
    level: bool = False


def claims() -> Iterator[Claim]:
    linf, rt, union, composition, best = robust = [
        f"{defense}-beta6" for defense in ("linf", "rt", "union", "composition", "all")
    ]
    general = [union, composition, best]
    yield Claim(
        "The named composite attacks are stronger than the union ones",
        [(f"{r} {a}_union_rt", f"{r} {a}_comp_rt") for r in general for a in ("pgd", "aaa")],
    )
    yield Claim(
        "ℓ∞ is stronger than RT against models that specialise in neither",
        [(f"{row} rt", f"{row} aaa") for row in ("natural", *general)],
    )
    yield Claim(
        "Union training does not defend against the composition",
        [(f"{union} robust_union", f"{union} robust_composition")]
        + [(f"{best} robust_composition", f"{union} robust_composition")],
    )
    yield Claim(
        "All beats composition-only training, and is the best against the composition",
        [
            (f"{best} {attack}", f"{row} {attack}")
            for row in ("natural", linf, rt, union, composition)
            for attack in ("aaa_comp_rt", "robust_composition")
        ],
    )
    yield Claim("A higher β helps against ℓ∞", [(f"{best} aaa", "all-beta1 aaa")])
    for cost, measure in (("natural", "clean"), ("RT", "rt")):
        yield Claim(
            f"A higher β costs {cost} accuracy", [(f"all-beta1 {measure}", f"{best} {measure}")]
        )
    yield Claim(
        "RT training gives the best natural accuracy",
        [(f"{rt} clean", f"{row} clean") for row in ("natural", linf, *general)],
    )
    yield Claim(
        "Of the robust models other than RT, All has the most stable logits",
        [
            (f"{row} {distance}", f"{best} {distance}")
            for row in (linf, union, composition)
            for distance in ("distance", "relative_distance")
        ],
    )
    yield Claim(
        "The worst transform gives the worst composite",
        [(f"{row} stands_at_worst", f"{row} stands_everywhere") for row in robust]
        + [(f"{row} aaa_comp_rt", f"{row} robust_composition") for row in robust],
        level=True,
    )
    yield Claim(
        "Our joint defence beats the paper's against the composition",
        [("joint robust_composition", f"{row} robust_composition") for row in general],
    )


def read_measures(*studies: Path) -> dict[Measure, np.ndarray]:
    """Each measure has a row for each seed that measured it, and a column for each image."""
    by_seed: dict[Measure, list[np.ndarray]] = {}
    for row in sorted(row for study in studies for row in study.glob("*-seed*")):
        paths = [row / name for name in ARRAYS if (row / name).exists()]
        arrays = {name: array for path in paths for name, array in np.load(path).items()}
        if "by_image" in arrays:
            arrays["distance"], arrays["relative_distance"] = arrays["by_image"][0]
        for measure, array in arrays.items():
            by_seed.setdefault(f"{row.name.rpartition('-seed')[0]} {measure}", []).append(array)
    return {measure: np.stack(arrays) for measure, arrays in by_seed.items()}


def over_images(first: np.ndarray, second: np.ndarray) -> float:
    """The p-value of a sign test on the images' means over seeds. On one seed, McNemar's."""
    gaps = first.mean(0) - second.mean(0)
    above, below = int((gaps > 0).sum()), int((gaps < 0).sum())
    return stats.binomtest(above, above + below).pvalue if above + below else 1.0


def over_seeds(first: np.ndarray, second: np.ndarray, same_models: bool) -> float:
    """The p-value of a t-test on the seeds' means, or 0 if there is no spread to test."""
    if len(first) == len(second) == 1:
        return 0.0
    with warnings.catch_warnings(action="ignore"):  # Seeds may agree exactly, as at 0%.
        test = stats.ttest_rel if same_models else stats.ttest_ind
        return float(np.nan_to_num(test(first.mean(1), second.mean(1)).pvalue, nan=1.0))


def sign(pair: tuple[Measure, Measure], measures: dict[Measure, np.ndarray]) -> int:
    """1 if the first is the higher beyond the luck of images and seeds, −1 if the lower, else 0."""
    first, second = (measures[measure] for measure in pair)
    same_models = len({measure.split()[0] for measure in pair}) == 1
    if max(over_images(first, second), over_seeds(first, second, same_models)) >= LEVEL:
        return 0
    return 1 if first.mean() > second.mean() else -1


def judge(claim: Claim, measures: dict[Measure, np.ndarray]) -> list[str]:
    """The verdict, and how many pairs are for the claim, against it, too close, and missing."""
    pairs = [pair for pair in claim.pairs if measures.keys() >= set(pair)]
    signs = [sign(pair, measures) for pair in pairs]
    if claim.level:  # No test can show two measures equal.
        signs = [-abs(sign) for sign in signs]
    counts = [*map(signs.count, (1, -1, 0)), len(claim.pairs) - len(signs)]
    _, against, close, missing = counts
    objections = {"does not hold": against, "not fully tested": missing, "too close to call": close}
    verdict = next((words for words, count in objections.items() if count), "holds")
    if any(len(measures[first]) == len(measures[second]) == 1 for first, second in pairs):
        verdict += ", on one seed"
    return [verdict, *map(str, counts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", type=Path, nargs="+", help="such as benchmarks/results/mnist")
    measures = read_measures(*parser.parse_args().studies)
    print(
        "| Claim | Verdict | For | Against | Too close | Rows missing |\n|---|---|--:|--:|--:|--:|"
    )
    for claim in claims():
        print(f"| {' | '.join([claim.text, *judge(claim, measures)])} |")


if __name__ == "__main__":
    main()
