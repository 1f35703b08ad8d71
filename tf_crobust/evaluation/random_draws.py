"""How often the model errs under changes that are drawn at random, and which of them do harm."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_crobust.attacks.engine.pool import Arrays
from tf_crobust.attacks.engine.runner import Runner
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.config import AttackConfig
from tf_crobust.evidence import witnesses
from tf_crobust.evidence.curves import limits_of
from tf_crobust.evidence.witnesses import Witnesses
from tf_crobust.results.means import mean_interval
from tf_crobust.threat import Threat, ThreatModel

# With the seed, it decides every draw. Stored results are verified by making the draws again.
STAGE = "random"
# The narrowest threat that holds a change is one of these.
KINDS = (Threat.NOISE, Threat.RT, Threat.COMPOSITION)
_TRANSFORM, _NOISE, _RADIUS, _SIGNS = range(4)
# An evaluation makes about so many draws, or as many as hold so many pixels. That is a small share
# of what the attacks cost even where they break every image at once.
_DRAWS, _DRAWN_PIXELS, _FEWEST_EACH, _MOST_EACH = 1024, 1 << 24, 2, 16
# Trying each limit alone gets this share of the draws' passes, and taking breaks apart that share.
_ALONE_SHARE, _BREAKS_SHARE = 0.5, 0.25
_FEWEST_ALONE, _FEWEST_BREAKS, _MOST_BREAKS = 12, 6, 32


class Amounts(NamedTuple):
    """How much is tried. It follows neither the model, the batch size nor the number of workers.

    Args:
        draws: of each image.
        alone: for each image, how often it is tried at each limit alone.
        breaks: the share of the images whose breaks are taken apart.
    """

    draws: int
    alone: np.ndarray
    breaks: float

    @classmethod
    def of(cls, config: AttackConfig, threat: ThreatModel, shape: tuple[int, ...]) -> "Amounts":
        """For examples of shape [N, H, W, C]."""
        count, usual = shape[0], min(_DRAWS, _DRAWN_PIXELS // math.prod(shape[1:]))
        draws = math.ceil(config.effort * np.clip(usual // count, _FEWEST_EACH, _MOST_EACH))
        draws = draws if config.random_draws is None else config.random_draws
        each = max(count * draws, config.effort * usual) / max(1, len(limits_of(threat)))
        tries = min(2 * count, max(_FEWEST_ALONE, round(_ALONE_SHARE * each)))
        alone = np.bincount((2 * np.arange(tries) + 1) * count // (2 * tries), minlength=count)
        return cls(
            draws, alone, np.clip(_BREAKS_SHARE * each, _FEWEST_BREAKS, _MOST_BREAKS) / count
        )


class Drawn(NamedTuple):
    """What was found on one part's examples. L counts the threat's `limits_of`.

    Args:
        shares: [N], of each image's draws on which the model is right.
        tries: how often each limit was tried alone, on images that are right when clean.
        wrong: [L], how many of those the model got wrong, and `harm` how much of its lead it lost.
        examined: [M], the examples whose breaks were taken apart.
        mattered: [M, L], how much of a break's margin each change gives; 0 if it is not needed.
    """

    shares: np.ndarray
    tries: int
    wrong: np.ndarray
    harm: np.ndarray
    examined: np.ndarray
    mattered: np.ndarray


def drawn_images(stage: Stage, examples: np.ndarray, draw: int) -> Witnesses:
    """The examples under a transform and noise that are each even within their limits."""
    space, threat, noise = stage.space, stage.threat, None
    shares = stage.uniform(examples, [len(space.names)], _TRANSFORM, draw)
    if threat.epsilon:
        pixels = stage.uniform(examples, stage.image_shape, _NOISE, draw)
        radii = stage.uniform(examples, (1, 1, 1), _RADIUS, draw)
        noise = threat.epsilon * threat.noise.evenly(pixels, radii)
    return _changed(stage, examples, space.clip(space.at(shares)), noise)


def copies_to_judge(images: np.ndarray, levels: int | None) -> list[np.ndarray]:
    """With `pixel_levels`, a mistake counts only if it is also made on the rounded image."""
    return (
        [images, np.round(images * (levels - 1)) / np.float32(levels - 1)] if levels else [images]
    )


def measure(
    runner: Runner,
    amounts: Amounts,
    clean_margin: np.ndarray,
    breaks: Witnesses | None,
    standing: Mapping[Threat, np.ndarray],
) -> tuple[Drawn, dict[Threat, Stage]]:
    """Also gives a stage for each kind of change that broke an image which the attacks had not.

    Args:
        breaks: the witnesses of which some are taken apart.
        standing: for each threat that gets a figure, the examples that are not broken so far.
    """
    count, limits = len(runner.labels), limits_of(runner.threat)
    alone = amounts.alone[runner.first : runner.first + count] * (clean_margin < 0)
    breaks = breaks or witnesses.none_of(runner.images.shape[1:], len(runner.threat.space.names))
    wanted = min(len(breaks.example), math.ceil(amounts.breaks * count - 1e-9))
    breaks = breaks.take(np.linspace(0, len(breaks.example) - 1, wanted).astype(int))

    def work(stage: Stage, examples: np.ndarray) -> Arrays:
        trials = _Trials(stage, standing)
        draws = (drawn_images(stage, examples, draw) for draw in range(amounts.draws))
        right = np.sum([trials.margins(images) < 0 for images in draws], axis=0)
        wrong, harm = _each_alone(trials, [*limits.values()], alone, clean_margin)
        # Noise goes first, so that a break is put down to it only if it is needed.
        order = np.lexsort((harm, [name != "epsilon" for name in limits]))
        mattered = _needed(trials, breaks, [*limits.values()], order)
        found = {"right": right, "wrong": wrong, "harm": harm, "mattered": mattered}
        return found | trials.missed()

    def search(stage: Stage, examples: np.ndarray) -> Arrays:
        return stage.in_blocks(examples, lambda _: work(stage, examples), count)

    runner = dataclasses.replace(runner, done={})  # It is no attack, and has no record among them.
    found = runner.search(
        STAGE, Threat.COMPOSITION, np.arange(count), search, amounts.draws
    ).outcome
    stages = {}
    for kind in (kind for kind in KINDS if f"{kind}_example" in found):
        data = runner.pool, runner.images, runner.labels, runner.threat, runner.config
        stages[kind] = stage = Stage(*data, STAGE, within=kind)
        stage.add(missed := Witnesses(*(found[f"{kind}_{name}"] for name in Witnesses._fields)))
        stage.margin[missed.example] = found[f"{kind}_margin"]
        stage.predicted[missed.example] = found[f"{kind}_predicted"]
    alone_found = int(alone.sum()), found["wrong"], found["harm"]
    examined = runner.first + breaks.example
    return Drawn(found["right"] / amounts.draws, *alone_found, examined, found["mattered"]), stages


def joined(parts: Sequence[Drawn]) -> Drawn:
    """Of all the examples."""
    shares, tries, wrong, harm, examined, mattered = zip(*parts, strict=True)
    totals = sum(tries), np.sum(wrong, axis=0), np.sum(harm, axis=0)
    return Drawn(np.concatenate(shares), *totals, np.concatenate(examined), np.vstack(mattered))


def record(drawn: Drawn, draws: int, threat: ThreatModel) -> dict[str, Any]:
    """As results store it, with the costliest limit first."""
    names, needed = [*limits_of(threat)], (drawn.mattered > 0).sum(axis=0)
    by_harm = np.lexsort((-drawn.harm, -drawn.wrong))
    by_need = by_harm[np.argsort(-needed[by_harm], kind="stable")]
    return {
        "draws": draws,
        "interval": list(mean_interval(drawn.shares)),
        "tries_alone": drawn.tries,
        "wrong_alone": {names[place]: int(drawn.wrong[place]) for place in by_harm},
        "breaks_examined": len(drawn.examined),
        "breaks_that_need": {names[place]: int(needed[place]) for place in by_need},
    }


def _changed(
    stage: Stage, examples: np.ndarray, transforms: np.ndarray, noise: np.ndarray | None
) -> Witnesses:
    images = centres = stage.centres(examples, transforms)
    if noise is not None and noise.any():
        images = stage.threat.noise.snap(centres + noise, centres, stage.threat.epsilon)
    return Witnesses(examples, transforms, images)


class _Trials:
    """Puts changed images to the model. No image that one of them breaks may be called robust."""

    def __init__(self, stage: Stage, standing: Mapping[Threat, np.ndarray]) -> None:
        self.stage, self._kept = stage, dict[Threat, list[Arrays]]()
        self._open = {kind: np.zeros(len(stage.labels), bool) for kind in KINDS}
        for kind, is_open in self._open.items():
            for threat in (threat for threat in standing if threat.contains(kind)):
                is_open |= standing[threat]

    def margins(self, tries: Witnesses, has_noise: np.ndarray | None = None) -> np.ndarray:
        """The margin of each, whose examples must differ. By default all have noise."""
        stage, labels = self.stage, self.stage.labels[tries.example]
        copies = copies_to_judge(tries.image, stage.config.pixel_levels)
        judged = [stage.pool.judge(images, labels) for images in copies]
        margin = np.min([margin for margin, _ in judged], axis=0)
        has_noise = np.full(len(labels), bool(stage.threat.epsilon)) & (
            has_noise is None or has_noise
        )
        is_moved = tries.transform.any(axis=1)
        of_kind = has_noise & ~is_moved, ~has_noise, has_noise & is_moved
        for kind, rows in zip(KINDS, of_kind, strict=True):
            if (rows := rows & (margin >= 0) & self._open[kind][tries.example]).any():
                self._open[kind][tries.example[rows]] = False
                kept = {"margin": margin[rows], "predicted": judged[0][1][rows]}
                self._kept.setdefault(kind, []).append(tries.take(rows)._asdict() | kept)
        return margin

    def missed(self) -> Arrays:
        """The breaks of examples that were standing, by their kind."""
        return {
            f"{kind}_{name}": np.concatenate([part[name] for part in parts])
            for kind, parts in self._kept.items()
            for name in parts[0]
        }


def _each_alone(
    trials: _Trials, limits: Sequence[np.ndarray], tries: np.ndarray, clean_margin: np.ndarray
) -> np.ndarray:
    """[2, L]: the mistakes with each change alone at an end of its range, and the lead lost."""
    stage, space, found = trials.stage, trials.stage.space, np.zeros((2, len(limits)))
    for turn in range(tries.max()):
        examples = np.flatnonzero(tries > turn)
        # An image's second try goes the other way, where the range has another.
        draws = (-1) ** turn * stage.uniform(examples, [len(space.names)], _SIGNS)
        is_low = (draws < 0) & (space.low < 0) | (space.high == 0)
        ends = np.where(space.is_place, draws, np.where(is_low, space.low, space.high))
        for place, columns in enumerate(limits):
            noise, has_noise = None, np.array(columns[0])
            if has_noise:
                pixels = stage.uniform(examples, stage.image_shape, _SIGNS, turn)
                noise = stage.threat.epsilon * stage.threat.noise.steepest(pixels).numpy()
            transforms = ends * (columns[1:] | space.is_place & ~has_noise)
            margin = trials.margins(_changed(stage, examples, transforms, noise), has_noise)
            lost = np.nan_to_num(margin - clean_margin[examples], posinf=0).clip(min=0)
            found[:, place] += (margin >= 0).sum(), lost.sum()
    return found


def _needed(
    trials: _Trials, breaks: Witnesses, limits: Sequence[np.ndarray], order: np.ndarray
) -> np.ndarray:
    """`mattered`. Each change is undone in turn, and stays undone if the image is still wrong."""
    stage, mattered = trials.stage, np.zeros((len(breaks.example), len(limits)), np.float32)
    if not len(breaks.example):
        return mattered
    examples, transforms = breaks.example, breaks.transform.copy()
    noise = breaks.image - stage.centres(examples, transforms)
    has_noise = abs(noise).max(axis=(1, 2, 3)) > witnesses.NO_NOISE
    margin = stage.pool.judge(breaks.image, stage.labels[examples])[0]
    for place in order:
        is_noise, columns = limits[place][0], limits[place][1:]
        rows = np.flatnonzero(has_noise if is_noise else transforms[:, columns].any(axis=1))
        if not len(rows):
            continue
        left, is_noisy = transforms[rows] * ~columns, has_noise[rows] & ~is_noise
        images = _changed(stage, examples[rows], left, noise[rows] * is_noisy[:, None, None, None])
        without = trials.margins(images, is_noisy)
        is_spare = without >= 0
        with np.errstate(invalid="ignore"):  # A score that is not finite has an infinite margin.
            gain = np.nan_to_num(np.maximum(margin[rows], 0) - without)
        mattered[rows, place] = np.where(is_spare, 0, gain)
        spared = rows[is_spare]
        transforms[spared], has_noise[spared] = left[is_spare], is_noisy[is_spare]
        margin[spared] = without[is_spare]
    return mattered
