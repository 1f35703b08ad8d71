"""The device's side of an attack: a fixed number of slots, each stepping one candidate."""

import enum
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crobust import losses, warp
from tf_crobust.criterion import Criterion
from tf_crobust.runtime import hardware, steps
from tf_crobust.runtime.batching import traced
from tf_crobust.threat import ThreatModel
from tf_crobust.threat.family import all_compile
from tf_crobust.threat.fill import Fill
from tf_crobust.threat.norm import Norm

Tensors = dict[str, tf.Tensor]
_SHARED_INPUTS = (
    *("clean", "label", "epsilon", "scale"),
    *("seed", "points", "start", "image", "first_transform"),
)
# A partial restart forgets a square of this share of the side, or this share of the pixels.
_PATCH_SHARE, _SPECKS_SHARE = 0.4, 0.4


class Start(enum.IntEnum):
    """Where a candidate's first point lies.

    GREY is as near to mid-grey as ε allows, where a network that thresholds its pixels has its
    gradients. PATCH and SPECKS are the GIVEN image, put back to that on some of its pixels.
    PULLED lightens one side and darkens the other, which moves a window that centres the image.
    """

    GIVEN = 0
    CENTRE = 1
    RANDOM = 2
    PULLED = 3
    GREY = 4
    STRIPES = 5
    PATCH = 6
    SPECKS = 7


class Slots(SimpleNamespace):
    """Row-aligned tensors, by name.

    Inputs: `clean`, `label`, `epsilon`, `low`, `high`, `scale` (a factor on each parameter),
    `seed`, `points` (how many to try), `start`, `image` and `first_transform`, and a
    rule's own settings. State: `done` (points tried), the next `point` with its `transform` and
    its warped `centre`, and `best_margin`, `best_point` and `best_transform`.
    """

    norm: Norm
    fill: Fill
    families: warp.Families
    criterion: Criterion

    def merged(self, logits: tf.Tensor) -> tf.Tensor:
        """Logits on which only the mistakes that count are left; see `Criterion.merged`."""
        return self.criterion.merged(logits, self.label)

    def warped(self, transforms: tf.Tensor) -> tf.Tensor:
        """The clean images under these transforms."""
        return warp.warp_in_range(self.clean, transforms * self.scale, self.fill, self.families)

    def project(self, points: tf.Tensor) -> tf.Tensor:
        """The points, brought within ε of the present centres."""
        return self.norm.project(points, self.centre, per_pixel(self.epsilon))

    def uniform(self, shape: tuple[int, ...]) -> tf.Tensor:
        """Draws from −1 to 1 that follow from each slot's own seed and step, and nothing else."""
        stream = _mixed(_mixed(tf.cast(self.seed, tf.uint32)) + tf.cast(self.done, tf.uint32))
        bits = _mixed(stream[:, None] + _mixed(tf.constant(np.arange(np.prod(shape)), tf.uint32)))
        draws = (tf.cast(tf.bitwise.right_shift(bits, 9), tf.float32) + 0.5) / 2**22 - 1
        return tf.reshape(draws, [-1, *shape])


class StepRule:
    """How an attack goes from one point to the next. It is hashable, and is compiled once.

    Attributes:
        uses_gradient: whether `step` is given the gradient of `loss`.
        claims: whether a point that seems to be wrong is put to the model as a break.
    """

    uses_gradient, claims = False, True

    def begin(self, slots: Slots) -> Tensors:
        """The rule's own state in a slot that has just been filled."""
        return {}

    def loss(self, slots: Slots, logits: tf.Tensor) -> tf.Tensor:
        """What a gradient climbs, for each slot."""
        raise NotImplementedError

    def step(self, slots: Slots, logits: tf.Tensor, gradient: tf.Tensor) -> Tensors:
        """The changes of state, the next `point` among them, once `point` has been tried."""
        raise NotImplementedError


class Kernels(NamedTuple):
    """The parts of a step that do not depend on the model. Each takes a dictionary of tensors."""

    rule: StepRule
    begin: Callable[..., Tensors]
    slope: Callable[..., tf.Tensor]
    step: Callable[..., Tensors]


class _Fixed(NamedTuple):
    """What a kernel is traced for, besides its rule."""

    norm: Norm
    fill: Fill
    families: warp.Families
    criterion: Criterion


def kernels(rule: StepRule, threat: ThreatModel, criterion: Criterion) -> Kernels:
    """A rule's kernels, traced once for each shape."""
    # On a CPU, XLA takes seconds to compile them, and saves little.
    xla = hardware.has_accelerator() and all_compile(threat.families) and hardware.allows_xla()
    return _kernels(rule, _Fixed(threat.noise, threat.fill, threat.families, criterion), xla)


@functools.cache
def _kernels(rule: StepRule, fixed: _Fixed, xla: bool) -> Kernels:
    own = _compiled(rule.begin, fixed, xla=False, static=False)

    def begin(inputs: Tensors) -> Tensors:
        state = _shared_begin(fixed, xla)({name: inputs[name] for name in _SHARED_INPUTS})
        return state | own(inputs | state)

    parts = (functools.partial(part, rule) for part in (_slope, _step))
    return Kernels(rule, begin, *(_compiled(part, fixed, xla) for part in parts))


@functools.cache
def _shared_begin(fixed: _Fixed, xla: bool) -> Callable[..., Tensors]:
    """The kernel that fills a slot. All rules share it, as it is slow to compile."""
    return _compiled(_begin, fixed, xla, static=xla)


def _compiled(
    part: Callable[..., Any], fixed: _Fixed, xla: bool, static: bool = True
) -> Callable[..., Any]:
    def kernel(tensors: Tensors, *more: Any) -> Any:
        return part(Slots(**fixed._asdict(), **tensors), *more)

    return traced(kernel, xla, static)


def per_pixel(values: tf.Tensor) -> tf.Tensor:
    """Shapes one value per slot so that it broadcasts over images."""
    return values[:, None, None, None]


def _begin(slots: Slots) -> Tensors:
    transform, shape = slots.first_transform, tuple(slots.clean.shape[1:])
    slots.centre, slots.done = slots.warped(transform), tf.zeros_like(slots.label) - 1
    draws, epsilon = slots.uniform(shape), per_pixel(slots.epsilon)
    rows, columns = (tf.linspace(-1.0, 1.0, side) for side in shape[:2])
    down, right = per_pixel(draws[:, 0, 0, 0]), per_pixel(draws[:, -1, -1, 0])
    ramp = down * rows[:, None, None] + right * columns[:, None]
    noises = {
        Start.CENTRE: 0.0,
        Start.RANDOM: epsilon * slots.norm.random(draws),
        Start.PULLED: epsilon * slots.norm.steepest(ramp + tf.zeros_like(draws)),
        Start.GREY: 0.5 - slots.centre,
        Start.STRIPES: epsilon * slots.norm.steepest(draws[:, :1] + tf.zeros_like(draws)),
    }
    grey = slots.project(0 * draws + 0.5)
    # A patch lies up to three quarters of the way from the middle to the edge.
    offset = tf.maximum(
        abs(rows[:, None, None] - 0.75 * down), abs(columns[:, None] - 0.75 * right)
    )
    forgotten = tf.where(
        per_pixel(slots.start == int(Start.PATCH)),
        offset < _PATCH_SHARE,
        draws[..., :1] < 2 * _SPECKS_SHARE - 1,
    )
    point = tf.where(per_pixel(slots.start != int(Start.GIVEN)) & forgotten, grey, slots.image)
    for start, noise in noises.items():
        point = steps.choose(slots.start == int(start), slots.centre + noise, point)
    point, unseen = slots.project(point), tf.fill(tf.shape(slots.label), -np.inf)
    state = {"done": slots.done + 1, "centre": slots.centre, "rival": tf.zeros_like(slots.label)}
    state |= dict.fromkeys(("moved", "has_gradient"), tf.zeros_like(slots.label, tf.bool))
    for kind in ("", "best_", "suspect_"):
        state |= {f"{kind}point": point, f"{kind}transform": transform}
    return state | {"best_margin": unseen, "suspect_margin": unseen, "first_wrong": slots.points}


def _slope(rule: StepRule, slots: Slots, logits: tf.Tensor) -> tf.Tensor:
    return steps.slope_of(lambda logits: rule.loss(slots, logits), logits)


def _step(
    rule: StepRule, slots: Slots, logits: tf.Tensor, worst: tf.Tensor, gradient: tf.Tensor
) -> Tensors:
    """`worst` is the highest margin among the draws of a randomised model, else just the margin."""
    is_busy, margin = slots.done < slots.points, slots.criterion.margin(logits, slots.label)
    changes = {"moved": slots.moved | (is_busy & (slots.done > 0) & (margin != slots.best_margin))}
    # Taking ties as well lets a random search cross the plateaus of a saturated model.
    for kind, value in (("best", margin), ("suspect", worst)):
        is_better = is_busy & (value >= getattr(slots, f"{kind}_margin"))
        seen = {"margin": value, "point": slots.point, "transform": slots.transform}
        if kind == "best":
            rival = losses.rival(slots.merged(logits), slots.label)
            changes["rival"] = tf.where(is_better, rival, slots.rival)
        for name, new in seen.items():
            changes[f"{kind}_{name}"] = steps.choose(
                is_better, new, getattr(slots, f"{kind}_{name}")
            )
    changes["first_wrong"] = tf.minimum(
        slots.first_wrong, tf.where(worst >= 0, slots.done, slots.points)
    )
    gradient = steps.without_nan(gradient)
    if rule.uses_gradient:
        changes["has_gradient"] = slots.has_gradient | tf.reduce_any(gradient != 0, [1, 2, 3])
    vars(slots).update(changes)
    return changes | rule.step(slots, logits, gradient) | {"done": slots.done + 1}


def _mixed(bits: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's finaliser. TensorFlow's generators take one seed for a whole batch."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, shift))
        bits *= tf.constant(factor, tf.uint32)
    return bits
