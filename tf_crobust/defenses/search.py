"""The compiled inner searches that find x' during training."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_crobust import losses, warp
from tf_crobust.criterion import Criterion
from tf_crobust.runtime import hardware, steps
from tf_crobust.threat import ThreatModel
from tf_crobust.threat.family import all_compile
from tf_crobust.threat.norm import Norm

# A batch of images up to this size leaves most of a GPU idle, so all candidates share a pass.
_MOST_VALUES_IN_ONE_PASS = 32 * 32
_RANDOM_START = 0.5  # The size of a single step's random start, in units of ε.


def default_step_size(epsilon: float, steps: int) -> float:
    """PGD's steps add up to 5/3 of ε, but no step is larger than ε."""
    return epsilon * min(1.0, 5 / 3 / steps)


def warped_candidates(images: tf.Tensor, transforms: tf.Tensor, threat: ThreatModel) -> tf.Tensor:
    """As `warp.warp_many`, under XLA but for JPEG and users' own transforms, which come last."""
    first = tuple(family for family in threat.families if all_compile([family]))
    count = sum(len(family.parameters) for family in first)
    warped = hardware.compiled(warp.warp_many)(images, transforms[..., :count], threat.fill, first)
    return warp.adjusted(warped, transforms[..., count:], threat.families[len(first) :])


class Batch(NamedTuple):
    """One replica's share of a step. The RT candidates are drawn in the step if they are None.

    Args:
        offsets: for each image and class, added to the logits in the loss.
        stays_clean: whether each image is trained on as it is.
    """

    images: tf.Tensor
    labels: tf.Tensor
    transforms: tf.Tensor | None = None
    warped: tf.Tensor | None = None
    weights: tf.Tensor | None = None
    offsets: tf.Tensor | None = None
    stays_clean: tf.Tensor | None = None

    def shifted(self, logits: tf.Tensor) -> tf.Tensor:
        """The logits as the loss should see them."""
        return logits if self.offsets is None else logits + self.offsets

    def rows_from(self, start: tf.Tensor | int) -> "Batch":
        """The batch without its first rows."""
        return Batch(*(None if field is None else field[start:] for field in self))


@dataclasses.dataclass(frozen=True)
class Search:
    """The searches of one step, with its budgets and its randomness."""

    logits_of: Callable[[tf.Tensor], tf.Tensor]
    threat: ThreatModel
    epsilon: tf.Tensor | float
    step_size: tf.Tensor | float
    pgd_steps: int
    seed: tf.Tensor
    replica: tf.Tensor | int = 0
    replicas: int = 1
    criterion: Criterion = Criterion()

    @property
    def norm(self) -> Norm:
        """The norm that bounds the noise."""
        return self.threat.noise

    def with_steps(self, fewest: int) -> "Search":
        """The search with at least so many steps of PGD."""
        if self.pgd_steps >= fewest:
            return self
        size = default_step_size(1.0, fewest) * self.epsilon
        return dataclasses.replace(self, pgd_steps=fewest, step_size=size)

    def single_step(
        self, centres: tf.Tensor, loss_of: Callable[[tf.Tensor], tf.Tensor]
    ) -> tf.Tensor:
        """One step up `loss_of` from a random start, not brought back within ε.

        That is N-FGSM (de Jorge et al., 2022). A network soon learns to defeat a projected step.
        """
        noise = self.norm.random(tf.random.stateless_uniform(tf.shape(centres), self.seed, -1, 1))
        start = tf.clip_by_value(centres + _RANDOM_START * self.epsilon * noise, 0.0, 1.0)
        return tf.clip_by_value(start + self.step_size * self._ascent(loss_of, start), 0.0, 1.0)

    def _ascent(self, loss_of: Callable[[tf.Tensor], tf.Tensor], points: tf.Tensor) -> tf.Tensor:
        def ascent(points: tf.Tensor) -> tf.Tensor:
            _, (gradient,) = steps.scaled_gradients(self.logits_of, loss_of, [points])
            return self.norm.steepest(gradient)

        return steps.in_own_graph(ascent, points)

    def pgd(
        self,
        start: tf.Tensor,
        centres: tf.Tensor,
        loss_of: Callable[[tf.Tensor], tf.Tensor],
        scales: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Climbs `loss_of` the logits from `start`, within ε of `centres`.

        Args:
            scales: a factor on the step size for each step and image.
        """

        def step(done: tf.Tensor, points: tf.Tensor) -> list[tf.Tensor]:
            direction = self._ascent(loss_of, points)
            scale = 1.0 if scales is None else steps.per_row(tf.gather(scales, done), points)
            moved = self.norm.project(
                points + scale * self.step_size * direction, centres, self.epsilon
            )
            return [done + 1, tf.ensure_shape(moved, start.shape)]

        _, points = tf.while_loop(
            lambda *_: True,
            step,
            [0, start],
            maximum_iterations=self.pgd_steps,
            parallel_iterations=1,
        )
        return points

    def pgd_on_kl(self, centres: tf.Tensor, reference: tf.Tensor) -> tf.Tensor:
        """Noise that moves the prediction away from `reference`, the logits at the centres."""
        start = centres + 0.001 * tf.random.stateless_normal(tf.shape(centres), self.seed)
        return self.pgd(start, centres, lambda logits: losses.kl_divergence(reference, logits))

    def worst_warp(
        self,
        batch: Batch,
        loss_of: Callable[[tf.Tensor], tf.Tensor],
        seen_as: Callable[[tf.Tensor], tf.Tensor] = lambda warped: warped,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each image's worst candidate, and its logits.

        Args:
            loss_of: takes [N, K, classes].
            seen_as: changes each candidate before the network scores it.
        """
        warped = batch.warped
        if warped is None:
            warped = warped_candidates(batch.images, batch.transforms, self.threat)
        logits = self._logits_of_candidates(seen_as(warped))
        worst = tf.argmax(loss_of(logits), axis=1, output_type=tf.int32)
        return tf.gather(warped, worst, batch_dims=1), tf.gather(logits, worst, batch_dims=1)

    def _logits_of_candidates(self, candidates: tf.Tensor) -> tf.Tensor:
        """From [N, K, H, W, C] to [N, K, classes]."""
        values = candidates.shape[2:].num_elements()
        if hardware.wants_xla() and values and values <= _MOST_VALUES_IN_ONE_PASS:
            logits = self.logits_of(tf.reshape(candidates, [-1, *candidates.shape[2:]]))
            return tf.reshape(logits, [-1, tf.shape(candidates)[1], tf.shape(logits)[1]])
        # One pass per candidate keeps the activations at the size of a batch.
        by_candidate = tf.transpose(candidates, [1, 0, 2, 3, 4])
        return tf.transpose(
            tf.map_fn(self.logits_of, by_candidate, parallel_iterations=1), [1, 0, 2]
        )

    def worst_warp_by_kl(self, batch: Batch, clean: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each image's warp that moves the prediction farthest from `clean`, and its logits."""
        return self.worst_warp(batch, lambda logits: losses.kl_divergence(clean[:, None], logits))

    def worst_warp_by_margin(
        self, batch: Batch, seen_as: Callable[[tf.Tensor], tf.Tensor] = lambda warped: warped
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each image's warp that comes nearest to a mistake that counts, and its logits."""
        labels, batch = batch.labels[:, None], self._with_worst_limits(batch)
        return self.worst_warp(batch, lambda z: self.criterion.margin(z, labels), seen_as)

    def _with_worst_limits(self, batch: Batch) -> Batch:
        """Moves the first candidate's exposure, colour and blur to the limits that do most harm.

        Their harm grows steadily towards a limit, and few random draws get all of them there.
        """
        threat, space = self.threat, self.threat.space
        reach = 2 * space.radius * ~(space.is_geometric | space.is_discrete | space.is_place)
        if batch.transforms is None or not reach.any():
            return batch

        def logits_of(rows: tf.Tensor) -> tf.Tensor:
            return self.logits_of(
                warp.warp_in_range(batch.images, rows, threat.fill, threat.families)
            )

        first, loss_of = batch.transforms[:, 0], lambda z: self.criterion.log_odds(z, batch.labels)
        _, (slope,) = steps.scaled_gradients(logits_of, loss_of, [first])
        moved = tf.clip_by_value(first + reach * tf.sign(slope), space.low, space.high)
        transforms = tf.concat([moved[:, None], batch.transforms[:, 1:]], axis=1)
        return batch._replace(
            transforms=tf.ensure_shape(transforms, batch.transforms.shape), warped=None
        )

    def survives(
        self, batch: Batch, threat: str, under_noise: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Which images withstand a quick attack. It tracks training, and is too weak to report.

        Args:
            under_noise: the result for `linf`, if that is known already.
        """
        labels, criterion = batch.labels, self.criterion

        def survives_noise(centres: tf.Tensor) -> tf.Tensor:
            points = self.pgd(centres, centres, lambda logits: criterion.log_odds(logits, labels))
            return criterion.margin(self.logits_of(points), labels) < 0

        if under_noise is None:
            under_noise = True if threat == "rt" else survives_noise(batch.images)
        if threat == "linf":
            return under_noise
        warped, logits = self.worst_warp_by_margin(batch)
        standing = (criterion.margin(logits, labels) < 0) & under_noise
        return standing & survives_noise(warped) if threat == "composition" else standing
