"""Train a linear classifier for each threat and each N, and attack them all on fresh examples."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_crobust.config import TheoryConfig
from tf_crobust.report import figures, words
from tf_crobust.report.tables import Table
from tf_crobust.runtime.progress import progress_bar
from tf_crobust.store import files, records
from tf_crobust.store.jobs import JobKind, job_folder
from tf_crobust.theory import linear
from tf_crobust.theory.distribution import Distribution
from tf_crobust.threat import THREATS

TABLE, FIGURE = "theory.csv", "theory.png"
THEORY = JobKind("theory.json", compared=("settings",), products=(TABLE, FIGURE))
_NAMES = {threat: words.THREAT_NAMES[threat] for threat in THREATS}
_TITLES = {"clean": "natural", **_NAMES}


class Outcome(NamedTuple):
    """One classifier's accuracy in each setting, when RT reaches `swaps` places."""

    swaps: int
    trained_for: str
    accuracy: dict[str, float]


def run_theory(config: TheoryConfig, output_dir: files.PathLike | None = None) -> list[Outcome]:
    """Trains and attacks the classifiers. With `output_dir`, writes the table and the figure.

    run_theory(TheoryConfig(dimension=400, swaps=(0, 8)))
    """
    if output_dir is None:
        return _outcomes(config)
    with job_folder(THEORY, output_dir, {"settings": records.plain(config)}) as folder:
        outcomes = _outcomes(config)
        folder.begin()
        rows = [{**outcome._asdict(), **outcome.accuracy} for outcome in outcomes]
        folder.write_csv(TABLE, ["swaps", "trained_for", *linear.SETTINGS], rows)
        folder.write_bytes(FIGURE, _figure(config, outcomes))
    return outcomes


def as_text(config: TheoryConfig, outcomes: Sequence[Outcome]) -> str:
    """The tables that `crobust theory` prints."""
    source = _distribution(config)
    widest = Table(
        ["Trained for", "clean", *_NAMES.values()],
        [
            [_TITLES[outcome.trained_for], *map("{:.1%}".format, outcome.accuracy.values())]
            for outcome in outcomes
            if outcome.swaps == config.swaps[-1]
        ],
    )
    by_swaps = Table(
        ["N", *map(str, config.swaps)],
        [
            [_NAMES[threat], *map("{:.1%}".format, _best(outcomes, threat))]
            for threat in ("rt", "union", "composition")
        ],
    )
    return (
        f"d = {source.dimension}, p = {source.p:g}, η = {source.eta:.4g}, ε = 2η; "
        f"{config.test_examples:,} test examples\n\n"
        f"Accuracy when RT reaches N = {config.swaps[-1]} places:\n{widest}\n\n"
        f"The best of the five classifiers under each threat:\n{by_swaps}\n\n"
        f"By the theorem, none beats 50% under composition from N = "
        f"{source.fewest_swaps_for_chance} on."
    )


def _distribution(config: TheoryConfig) -> Distribution:
    assert config.eta is not None
    return Distribution(config.dimension, config.p, config.eta)


def _outcomes(config: TheoryConfig) -> list[Outcome]:
    source, generator = _distribution(config), np.random.default_rng(config.seed)

    def signed(count: int) -> np.ndarray:
        features, labels = source.sample(count, generator)
        return np.multiply(features, labels[:, None], out=features)

    train, test = signed(config.train_examples), signed(config.test_examples)
    fitted: dict[tuple[str, int], np.ndarray] = {}
    outcomes = []
    pairs = list(itertools.product(config.swaps, linear.SETTINGS))
    for swaps, threat in progress_bar(iterable=pairs, desc="Training", leave=False):
        key = threat, 0 if threat in ("clean", "linf") else swaps
        if key not in fitted:
            fitted[key] = linear.fit(train, threat, source.epsilon, swaps)
        accuracy = {
            setting: linear.accuracy(fitted[key], test, setting, source.epsilon, swaps)
            for setting in linear.SETTINGS
        }
        outcomes.append(Outcome(swaps, threat, accuracy))
    return outcomes


def _best(outcomes: Sequence[Outcome], setting: str) -> list[float]:
    by_swaps = itertools.groupby(outcomes, lambda outcome: outcome.swaps)
    return [max(outcome.accuracy[setting] for outcome in group) for _, group in by_swaps]


def _figure(config: TheoryConfig, outcomes: Sequence[Outcome]) -> bytes:
    names = {"clean": "clean", **_NAMES}
    lines = {title: _best(outcomes, setting) for setting, title in names.items()}
    return figures.by_swaps(config.swaps, lines, _distribution(config).fewest_swaps_for_chance)
