"""The training step that all defences share."""

import inspect
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_crobust import losses, warp
from tf_crobust.config import MAX_CLASSES, ModelConfig, TrainConfig, largest_step
from tf_crobust.criterion import TrainingCriterion
from tf_crobust.data.selection import MOST_SAMPLED
from tf_crobust.defenses import adapting, network_check, other_outputs
from tf_crobust.defenses.inputs import (
    as_batch,
    as_pixels,
    naming_bad_input,
    sample_of,
    with_arrays_as_datasets,
)
from tf_crobust.defenses.quick_passes import QuickPasses
from tf_crobust.defenses.recipes import (
    FastRecipe,
    FineTuningRecipe,
    PaperRecipe,
    Recipe,
)
from tf_crobust.defenses.search import Batch, Search, default_step_size, warped_candidates
from tf_crobust.errors import UserError, check_range
from tf_crobust.models.keras import backend
from tf_crobust.runtime import compat, hardware, steps
from tf_crobust.settings import check_values
from tf_crobust.store import files, saving
from tf_crobust.threat import ThreatModel
from tf_crobust.threat.family import all_compile
from tf_crobust.warp_checks import check_transforms

_fold_in = tf.random.experimental.stateless_fold_in
_NOISE, _TRANSFORMS, _LAYERS = range(3)
# The accuracy under the quick attack that tracks training. It is far above the robust accuracy.
WEAK_ATTACK = "weak_attack_accuracy"
# The accuracies under noise alone: in as few steps as training takes, and in enough of them.
FEW_STEPS, PGD_ALONE = "few_steps_accuracy", "pgd_accuracy"
AT_RANDOM = "random_accuracy"
# A network can learn to defeat fewer steps than this without becoming robust.
SAFE_PGD_STEPS = 4
_MONITORING_DRAWS = 6


class Defense(keras.Model):
    """Trains `network` on mean CE(f(x), y) + β · mean KL(f(x) ‖ f(x')).

        model = TradesAll(network, ThreatModel(0.3), beta=6.0)
        model.compile(optimizer=keras.optimizers.Adam())
        model.fit(images, labels, batch_size=128)

    Args:
        network: any Keras classifier. It may end in a softmax or a sigmoid. It is trained in place,
            and keeps its own inputs and outputs. The defence takes pixels from 0 to 1 or uint8.
        threat: the budgets.
        beta: the weight of the KL term.
        pgd_steps: signed steps in the search for noise; 10 for the TRADES defences.
        pgd_step_size: their size; by default 5/3 of ε shared among them.
        rt_draws: random warps per image, to keep the worst of; 10 for the TRADES defences.
        epsilon_ramp_steps: updates over which ε grows from nothing.
        weight_decay: coupled, as an L2 term on every trainable weight.
        seed: with the step and the replica, it decides every random draw.
        errors: the mistakes that a search with labels aims at, by number, such as `["1:0"]`.
        **kwargs: fields of `ModelConfig`, such as `input_mean`, that say what the network takes.

    A defence of your own overrides `perturb`, and `example_losses` if it wants another loss.
    """

    monitored_threat = "composition"
    perturbs = True
    uses_warps = True
    usual_pgd_steps, usual_rt_draws, rt_spread = 10, 10, 1.0
    # The optional fields of a `TrainConfig` that it takes. A new run refuses the others.
    settings: tuple[str, ...] = ("beta", "pgd_steps", "pgd_step_size", "rt_draws")
    # What fills a run's open settings and makes its optimiser, for each value of `--recipe`.
    recipes: dict[str, Recipe] = {
        "fast": FastRecipe(),
        "fine_tuning": FineTuningRecipe(),
        "paper": PaperRecipe(),
    }
    # Whether a run revives the network's dead units, and `--init_from` may widen it.
    revives_units = False
    # Whether it bounds pixels, for which a user's own transform must have `ranges`.
    needs_ranges = False

    def __init__(
        self,
        network: keras.Model,
        threat: ThreatModel | None = None,
        beta: float = 6.0,
        pgd_steps: int | None = None,
        pgd_step_size: float | None = None,
        rt_draws: int | None = None,
        epsilon_ramp_steps: int = 0,
        weight_decay: float = 0.0,
        seed: int = 0,
        errors: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        compat.refuse_other_backend()
        config = ModelConfig.taken_from(kwargs)
        # Noise must reach the network in float32, whatever the global policy.
        super().__init__(**{**kwargs, "dtype": "float32"})
        if not isinstance(threat, ThreatModel) and (self.perturbs or threat is not None):
            raise UserError(f"threat must be a ThreatModel; got {threat!r}.")
        check_values(TrainConfig, beta=beta, pgd_steps=pgd_steps)
        check_values(TrainConfig, weight_decay=weight_decay, seed=seed)
        check_range("pgd_step_size", pgd_step_size, 0, largest_step(threat))
        check_range("rt_draws", rt_draws, 1)
        check_range("epsilon_ramp_steps", epsilon_ramp_steps, 0)
        given = network
        self.network = network = adapting.adapted(given, config)
        self._given = lambda: (backend.of_network(given), config)  # Keras tracks no function.
        self._drift_penalty: other_outputs.Penalty | None = None
        self.num_classes = (getattr(network, "output_shape", None) or [None])[-1]
        self.threat = threat or ThreatModel(0, 0, 0)
        self.has_threat = threat is not None
        self.beta = float(beta)
        self.pgd_steps = pgd_steps or self.usual_pgd_steps
        default_size = default_step_size(self.threat.epsilon, self.pgd_steps)
        self.pgd_step_size = default_size if pgd_step_size is None else pgd_step_size
        self.rt_draws = rt_draws or self.usual_rt_draws
        self.epsilon_ramp_steps = epsilon_ramp_steps
        self.weight_decay = weight_decay
        self.seed = seed
        self.criterion = TrainingCriterion.of(errors, self.num_classes or MAX_CLASSES)
        self._xla_allowed, self._checked_transforms = True, False
        self.seen_shape: tf.TensorShape | None = None
        self.mean_loss = keras.metrics.Mean(name="loss")
        self.mean_accuracy = keras.metrics.Mean(name="accuracy")
        # Saved defences hold this metric under the name of its attribute.
        self.mean_robust_accuracy = keras.metrics.Mean(name=WEAK_ATTACK)
        self.built = network.built
        self.check_network()

    def check_network(self) -> None:
        """Refuses a network that this defence cannot train."""

    def ramp_share(self, step: tf.Tensor | int) -> tf.Tensor | float:
        """The fraction of ε that applies at `step`."""
        if not self.epsilon_ramp_steps:
            return 1.0
        return tf.minimum(1.0, tf.cast(step + 1, tf.float32) / self.epsilon_ramp_steps)

    def perturb(self, search: Search, batch: Batch, clean: tf.Tensor) -> tf.Tensor:
        """x' for each image, given the clean logits in inference mode."""
        raise NotImplementedError

    def example_losses(self, batch: Batch, perturbed: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
        """Each image's loss, and the logits that the training accuracy is read from."""
        clean = self._logits(batch.images, training=True)
        loss = losses.cross_entropy(batch.shifted(clean), batch.labels)
        if perturbed is not None:
            pair = clean, self._logits(perturbed, training=True)
            loss += self.beta * losses.kl_divergence(*map(batch.shifted, pair))
        return loss, clean

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        """The network's logits, in float32."""
        return self._logits(as_pixels(images), training)

    def compile(self, optimizer: Any = "adam", **kwargs: Any) -> None:
        """As Keras's, without a loss. `metrics` see the kind of scores that the network gives."""
        if kwargs.get("loss") is not None:
            raise UserError("A defence has its own loss: call compile() without one.")
        if isinstance(metrics := kwargs.get("metrics"), list | tuple):  # It has its own accuracy.
            kwargs["metrics"] = [m for m in metrics if m not in ("accuracy", "acc")] or None
        optimizer = keras.optimizers.get(optimizer)
        if compat.computes_in_float16(self.network) and not hasattr(optimizer, "inner_optimizer"):
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
        self._xla_allowed = kwargs.get("jit_compile") is not False
        if kwargs.get("jit_compile", "auto") == "auto" or self.threat.min_jpeg_quality:
            alone = self.distribute_strategy.num_replicas_in_sync == 1
            kwargs["jit_compile"] = alone and self.uses_xla
        super().compile(optimizer=optimizer, **kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras calls this as it loads a saved defence, which can then go on training."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.network.built:
            compat.optimizer_variables(self.optimizer, self.network.trainable_weights)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As Keras's. The first call checks the network on some of the examples."""
        given = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        if self.network.built and self.seen_shape is None:
            sample = sample_of(given.get("x"), given.get("y"), MOST_SAMPLED)
            adapting.warn_if_frozen(self.network)
            if sample is not None:
                original = network_check.refuse_unfit(*self._given(), sample)
                network_check.refuse_unadapted(self.network, original)
                if original.sample_fit().has_learnt:
                    self.keep_other_outputs(sample[0].shape[1:])
        with naming_bad_input():
            return super().fit(**with_arrays_as_datasets(given))

    def keep_other_outputs(self, image_shape: tuple[int, ...]) -> None:
        """From now on, holds any outputs besides the class scores to what they are now."""
        self._drift_penalty = other_outputs.penalty_on_drift(self.network, image_shape)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As Keras's. For a robust accuracy, use `cr.evaluate`."""
        with naming_bad_input():
            return super().evaluate(*args, **kwargs)

    def drop_in(self) -> keras.Model:
        """The network as it was given, with its own inputs and outputs and the trained weights."""
        return adapting.original_of(self.network)

    @property
    def uses_xla(self) -> bool:
        """Whether the step is compiled. `compile(jit_compile=False)` keeps it from that."""
        layers = compat.all_layers(self.network)
        is_allowed = self._xla_allowed and all_compile(self.threat.families)
        return is_allowed and hardware.wants_xla() and hardware.suits_xla(layers)

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        """The means that `fit` and `evaluate` report."""
        rising = compat.to_be_maximised([self.mean_accuracy, self.mean_robust_accuracy])
        return [self.mean_loss, *rising, *compat.compiled_metrics(self)]

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        """One update, on a batch from `fit`."""
        batch = self._as_batch(data)
        return self._logged(data, self.update(batch, self.optimizer.iterations, self.uses_xla))

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        """Clean loss and accuracy, and accuracy under a quick attack at the full budget."""
        return self._logged(data, self.monitor(self._as_batch(data)))

    def update(self, batch: Batch, step: tf.Tensor, xla: bool = False) -> dict[str, tf.Tensor]:
        """One optimiser update on this replica's share. Returns per-example figures."""
        context = tf.distribute.get_replica_context()
        replicas = context.num_replicas_in_sync
        size = tf.cast(tf.shape(batch.labels)[0], tf.float32)
        global_size = context.all_reduce("sum", size) if replicas > 1 else size
        # XLA cannot hold the exchange between replicas, so only what precedes it is compiled.
        compute = tf.function(self.gradients, jit_compile=True) if xla else self.gradients
        replica = tf.cast(context.replica_id_in_sync_group, tf.int32)
        step = tf.cast(tf.convert_to_tensor(step), tf.int32)
        gradients, figures = compute(batch, step, global_size, replica, replicas)
        if replicas > 1 and hasattr(self.optimizer, "inner_optimizer"):
            gradients = _overflowing_together(gradients, context)
        compat.apply_scaled_gradients(self.optimizer, gradients, self.network.trainable_weights)
        if replicas > 1:
            self._share_statistics(context)
        return figures

    def gradients(
        self,
        batch: Batch,
        step: tf.Tensor,
        global_size: tf.Tensor,
        replica: tf.Tensor | int = 0,
        replicas: int = 1,
    ) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """This replica's part of the (loss-scaled) weight gradients, and per-example figures."""
        perturbed = self.adversarial(batch, step, replica, replicas) if self.perturbs else None
        weights = self.network.trainable_weights
        layer_seed = self._seed(_LAYERS, step, replica)
        with compat.seeded_layers(self.network, layer_seed), tf.GradientTape() as tape:
            with QuickPasses(self.network, folds=False).in_use():
                loss, logits = self.example_losses(batch, perturbed)
            if self._drift_penalty:
                loss += self._drift_penalty(batch.images)
            if batch.weights is not None:
                loss *= batch.weights
            penalty = sum(tf.cast(term, tf.float32) for term in self.network.losses)
            if self.weight_decay:
                penalty += self.weight_decay * tf.add_n([tf.nn.l2_loss(w) for w in weights])
            total = tf.reduce_sum(loss) / global_size + penalty / replicas
            scaled = compat.scale_loss(self.optimizer, total)
        correct = tf.cast(losses.margin(logits, batch.labels) < 0, tf.float32)
        return tape.gradient(scaled, weights), {"loss": loss, "accuracy": correct, "logits": logits}

    def adversarial(
        self, batch: Batch, step: tf.Tensor | int, replica: tf.Tensor | int = 0, replicas: int = 1
    ) -> tf.Tensor:
        """The x' that training uses at `step`."""
        share = self.ramp_share(step)
        search = self._search(share, self._seed(_NOISE, step, replica), replica, replicas)
        if self.uses_warps:
            batch = self._with_transforms(batch, self._seed(_TRANSFORMS, step, replica))
        perturbed = self.perturb(search, batch, search.logits_of(batch.images))
        if batch.stays_clean is not None:
            perturbed = steps.choose(batch.stays_clean, batch.images, perturbed)
        return tf.stop_gradient(tf.ensure_shape(perturbed, batch.images.shape))

    def monitor(self, batch: Batch, attacks: bool = True) -> dict[str, tf.Tensor]:
        """Per-example validation figures."""
        labels, logits = batch.labels, self._logits(batch.images)
        scores = adapting.deciding_scores(self.network, batch.images, logits)
        figures = {"loss": losses.cross_entropy(logits, labels), "logits": logits}
        figures["accuracy"] = losses.margin(scores, labels) < 0
        if self.has_threat and attacks:
            figures |= self._under_quick_attack(batch, self.criterion.margin(scores, labels) < 0)
            figures[AT_RANDOM] = (
                losses.margin(self._logits(self._randomly_changed(batch.images)), labels) < 0
            )
        return {name: tf.cast(values, tf.float32) for name, values in figures.items()}

    def _randomly_changed(self, images: tf.Tensor) -> tf.Tensor:
        threat, seed = self.threat, self._seed(_NOISE, 0, 0)
        transforms = warp.sample_transforms(threat, seed, images.shape[0] or tf.shape(images)[0], 1)
        warped = warped_candidates(images, transforms, threat)[:, 0]
        noise = threat.noise.random(tf.random.stateless_uniform(tf.shape(images), seed + 1, -1, 1))
        return tf.clip_by_value(warped + threat.epsilon * noise, 0.0, 1.0)

    def _under_quick_attack(self, batch: Batch, stands: tf.Tensor) -> dict[str, tf.Tensor]:
        threat, seed = self.monitored_threat, self._seed(_TRANSFORMS, 0, 0)
        batch = self._with_transforms(batch, seed, max(self.rt_draws, _MONITORING_DRAWS))
        own = self._search(1.0, seed)
        search = own.with_steps(SAFE_PGD_STEPS)
        if search is own or threat == "rt" or not self.perturbs:
            return {WEAK_ATTACK: stands & search.survives(batch, threat)}
        under_pgd = stands & search.survives(batch, "linf")
        return {
            WEAK_ATTACK: search.survives(batch, threat, under_pgd),
            FEW_STEPS: stands & own.survives(batch, "linf"),
            PGD_ALONE: under_pgd,
        }

    def export(self, filepath: files.PathLike) -> None:
        """Writes the bare network as a float32 SavedModel that remembers the threat model."""
        shape = getattr(self.network, "input_shape", None) or self.seen_shape
        if shape is None:
            raise UserError("The network's input shape is unknown: train it before exporting.")
        saving.export_saved_model(self.network, filepath, list(shape)[1:], self.record())

    def record(self) -> dict[str, Any]:
        """The record of an exported model, from which an evaluation takes its threat."""
        threat = self.threat.record() if self.has_threat else None
        return {"format": 1, "settings": {"threat": threat}}

    def get_config(self) -> dict[str, Any]:
        """What Keras stores of the defence."""
        plain = ("name", "beta", "pgd_steps", "pgd_step_size", "rt_draws", "epsilon_ramp_steps")
        own = [name for name in self.settings if hasattr(self, name)]
        return {
            "network": keras.saving.serialize_keras_object(self.network),
            **self.record()["settings"],
            **({"errors": self.criterion.texts()} if self.criterion.mistakes else {}),
            **{name: getattr(self, name) for name in (*plain, "weight_decay", "seed", *own)},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Defense":
        """Rebuilds a defence from the result of `get_config`."""
        network = keras.saving.deserialize_keras_object(config["network"])
        threat = config["threat"] and ThreatModel(**config["threat"])
        return cls(**{**config, "network": network, "threat": threat})

    def _logits(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        with compat.without_augmentation(self.network):
            return tf.cast(self.network(images, training=training), tf.float32)

    def _logged(self, data: Any, figures: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        means = self.mean_loss, self.mean_accuracy, self.mean_robust_accuracy
        tracked = [metric for metric in means if metric.name in figures]
        for metric in tracked:
            metric.update_state(figures[metric.name])
        labels = data["label"] if isinstance(data, dict) else data[1]
        scores = adapting.as_given(self.network, figures["logits"])
        given = compat.updated_metrics(self, labels, scores)
        return {metric.name: metric.result() for metric in tracked} | given

    def _as_batch(self, data: Any) -> Batch:
        batch = as_batch(data, self.num_classes)
        self.seen_shape = batch.images.shape
        if not self.network.built:
            with tf.init_scope():
                self.network(tf.zeros([1, *batch.images.shape[1:]]))
        if len(self.threat.families) > 2 and not self._checked_transforms:
            with tf.init_scope():
                sample = tf.random.stateless_uniform([4, *batch.images.shape[1:]], [0, 0]).numpy()
                check_transforms(self.threat, sample, self.needs_ranges)
            self._checked_transforms = True
        return batch

    def _seed(self, purpose: int, step: tf.Tensor | int, replica: tf.Tensor | int) -> tf.Tensor:
        return _fold_in(_fold_in(tf.constant([self.seed, purpose]), step), replica)

    def _search(
        self, share: tf.Tensor | float, seed: tf.Tensor, replica: Any = 0, replicas: int = 1
    ) -> Search:
        epsilon, size = share * self.threat.epsilon, share * self.pgd_step_size
        passes = QuickPasses(self.network, folds=True)

        def logits_of(images: tf.Tensor) -> tf.Tensor:
            with passes.in_use():
                return self._logits(images)

        return Search(
            logits_of,
            self.threat,
            epsilon,
            size,
            self.pgd_steps,
            seed,
            replica,
            replicas,
            self.criterion,
        )

    def _with_transforms(self, batch: Batch, seed: tf.Tensor, draws: int = 0) -> Batch:
        if batch.transforms is not None:
            return batch
        size = batch.images.shape[0] or tf.shape(batch.images)[0]
        draws = draws or self.rt_draws
        transforms = warp.sample_transforms(self.threat, seed, size, draws, self.rt_spread)
        return batch._replace(transforms=transforms)

    def _share_statistics(self, context: tf.distribute.ReplicaContext) -> None:
        """Averages batch norm's statistics, so that one checkpoint describes every replica."""
        statistics = [
            variable
            for layer in compat.all_layers(self.network)
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
            for variable in (layer.moving_mean, layer.moving_variance)
        ]
        if statistics:
            # A bare read has no device, which workers need to exchange it.
            values = [tf.identity(tf.convert_to_tensor(variable)) for variable in statistics]
            means = context.all_reduce("mean", values)
            for variable, mean in zip(statistics, means, strict=True):
                variable.assign(mean)


def _overflowing_together(
    gradients: list[tf.Tensor], context: tf.distribute.ReplicaContext
) -> list[tf.Tensor]:
    """Makes every replica skip a float16 step if one overflows: Keras 3 lets each decide alone."""
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(part)) for part in gradients])
    overflows = context.all_reduce("sum", tf.cast(~finite, tf.float32))
    return [gradients[0] + tf.where(overflows > 0, float("nan"), 0.0), *gradients[1:]]
