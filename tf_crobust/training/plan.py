"""From a config to everything that a run needs: its data, its settings and its model."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_crobust import __version__, defenses, warp
from tf_crobust.config import KERAS_SUFFIXES, DataConfig, TrainConfig, is_users_network
from tf_crobust.criterion import Criterion
from tf_crobust.data import Examples, Pipeline, Source, held
from tf_crobust.data.arrays import as_unit
from tf_crobust.data.classes import Classes, listed
from tf_crobust.data.label_table import read_class_names
from tf_crobust.data.selection import Selection, class_sample, select
from tf_crobust.data.training_images import TrainingImages
from tf_crobust.defenses import adapting, network_check
from tf_crobust.defenses.recipes import Recipe
from tf_crobust.errors import UserError
from tf_crobust.models import examination, hub
from tf_crobust.models.loading import load
from tf_crobust.models.protocol import Loaded
from tf_crobust.runtime import compat, hardware
from tf_crobust.store import files, records, saving
from tf_crobust.training import recipes
from tf_crobust.training.class_balance import class_weights
from tf_crobust.training.network_source import (
    bare_network,
    drop_in_flags,
    make_network,
    source_of,
    users_model,
)
from tf_crobust.training.revival import revive_dead_units
from tf_crobust.training.validation import Sample
from tf_crobust.warp_checks import check_transforms

log = logging.getLogger(__name__)

_MONITORED_EXAMPLES, _GUARDING_EXAMPLES, _REVIVAL_EXAMPLES = 256, 512, 512
_COUNTED_EXAMPLES = 20_000
# The fields of a `TrainConfig` that only some defences take.
_OPTIONAL_SETTINGS = {name for kind in defenses.BY_NAME.values() for name in kind.settings}


@dataclasses.dataclass(frozen=True)
class Plan:
    """A config whose every setting has been filled in, and its data.

    Args:
        start: the user's model that the run starts from, if there is one.
        training_images: gives all that will have trained the model, in this run and earlier ones.
    """

    config: TrainConfig
    strategy: tf.distribute.Strategy
    source: Source
    examples: Examples
    validation: Sample | None
    class_counts: np.ndarray
    class_weights: np.ndarray
    start: Loaded | None
    classes: Classes
    training_images: Callable[[], TrainingImages]

    def with_settings(self, **changes: Any) -> "Plan":
        """The plan with other fields in its config, on the same data."""
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **changes))

    @property
    def defense(self) -> type[defenses.Defense]:
        """The class that the config names."""
        return defenses.named(self.config.defense)

    @property
    def recipe(self) -> Recipe:
        """The recipe that the config names."""
        return recipes.recipe_of(self.config)

    @property
    def class_names(self) -> list[str] | None:
        """In the order of the model's scores, if they are known."""
        return self.classes.names or self.source.class_names

    @property
    def criterion(self) -> Criterion:
        """The mistakes that count."""
        return Criterion.of(self.config.errors, self.class_names or self.source.num_classes)

    @property
    def is_guarded(self) -> bool:
        """Whether the run hardens a model, and hands back only a better one."""
        limit = self.config.max_clean_drop
        return limit is not None and limit < 1 and self.defense.perturbs

    @property
    def is_pytorch(self) -> bool:
        """Whether the run trains a PyTorch module."""
        return self.start is not None and self.start.module is not None

    @property
    def pipeline(self) -> Pipeline:
        """The tf.data pipeline of training batches."""
        config, kind = self.config, self.defense
        assert config.batch_size is not None
        return Pipeline(
            self.examples,
            config.threat,
            config.batch_size,
            config.seed,
            bool(config.random_crop),
            bool(config.random_flip),
            (config.rt_draws or kind.usual_rt_draws) if kind.uses_warps else 0,
            config.rt_candidates == "pipeline",
            kind.rt_spread,
        )

    @property
    def total_steps(self) -> int:
        """The number of updates in the whole run."""
        assert self.config.epochs is not None
        return self.config.epochs * self.pipeline.steps_per_epoch

    @property
    def precision(self) -> str:
        """The dtype that the network computes in on these devices."""
        wanted = "float32" if self.is_pytorch else self.config.precision
        return hardware.resolve_precision(wanted, self.strategy)

    def record(self) -> dict[str, Any]:
        """What `config.json` holds."""
        return {
            "format": 1,
            "settings": records.plain(self.config),
            "data": {
                "image_shape": self.source.image_shape,
                "num_classes": self.source.num_classes,
                "class_names": self.source.class_names or self.config.class_names,
                "train_size": self.examples.size,
                "data_fingerprint": self.examples.fingerprint,
            },
            "starting_weights": self.start and self.start.fingerprint,
            "drop_in": vars(drop_in_flags(self.config)),
            "total_steps": self.total_steps,
            "started_with": {
                "tf_crobust": __version__,
                "tensorflow": tf.__version__,
                "keras": keras.__version__,
                "precision": self.precision,
                "replicas": self.strategy.num_replicas_in_sync,
            },
        }

    def build_model(self) -> defenses.Defense:
        """The compiled model at step 0, spread over the strategy's devices."""
        config, shape = self.config, self.source.image_shape
        keras.utils.set_random_seed(config.seed)
        with self.strategy.scope():
            network = self.starting_network()
            if config.init_from and self.defense.revives_units:
                revive_dead_units(network, self._warped_sample(), config.seed)
            model = self.wrap(compat.with_precision(network, self.precision))
            if config.init_from:
                model.keep_other_outputs(shape)
            model.compile(self.recipe.optimizer(config, shape, self.total_steps))
        return model

    def refuse_unfit(self) -> None:
        """Examines a user's network as an evaluation does, before training can spoil it."""
        config, source, model = self.config, self.source, self.start
        if not model and is_users_network(str(config.network)):
            model = load(bare_network(config, source.image_shape, source.num_classes))
        if model:
            known = config.model_config, class_sample(source, "train"), self.classes
            network_check.refuse_unfit(model, *known, may_be_untrained=not config.init_from)
        if config.keep_frozen:
            adapting.warn_if_frozen(self.new_network())
        if config.init_from and not config.forget_absent_classes:
            self._refuse_absent_classes()

    def _refuse_absent_classes(self) -> None:
        """Training makes a model forget them, and no validation would show it."""
        assert self.start is not None
        shape, present = self.source.image_shape, np.flatnonzero(self.class_counts)
        count = examination.count_classes(self.start, self.config.model_config, shape)
        if not len(absent := np.setdiff1d(np.arange(count), present)):
            return
        names = dict(enumerate(self.class_names or []))
        lacking = (
            f"The training images lack {len(absent)} of the model's {count} classes "
            f"({listed([names.get(label, str(label)) for label in absent])}), which it would forget"
        )
        if self.is_guarded:
            raise UserError(
                f"{lacking}. Add images of them, or give --forget_absent_classes if you do not "
                "need them."
            )
        log.warning("%s.", lacking)

    @property
    def has_test_split(self) -> bool:
        """Whether the data has labelled test images apart from those for training."""
        try:
            return self.source.is_split and len(self.source.first("test", 1)[1]) > 0
        except UserError:
            return False

    def test_sample(self) -> Sample:
        """Test images, on which a hardening run may check clean accuracy and nothing else."""
        return Sample.of_test(self.source, _GUARDING_EXAMPLES)

    def select(self, split: str, count: int | None, sample: str = "auto") -> Selection:
        """Examples on which to measure the run's model, as an evaluation would choose them."""
        held_out, trained_on = self.config.validation_examples, self.training_images()
        return select(self.source, split, held_out, count, sample, trained_on=trained_on)

    def starting_network(self) -> keras.Model:
        """A float32 network of the run's kind, with the weights of step 0."""
        return make_network(self.config, self.source.image_shape, self.source.num_classes, True)

    def new_network(self) -> keras.Model:
        """A float32 network of the run's kind, whose weights are yet to be set."""
        return make_network(self.config, self.source.image_shape, self.source.num_classes)

    def wrap(self, network: keras.Model) -> defenses.Defense:
        """The config's defence around a network."""
        config = self.config
        # Every defence gets these, since even its validation attack runs PGD.
        names = {"beta", "pgd_steps", "pgd_step_size", "weight_decay", "seed"}
        names |= _OPTIONAL_SETTINGS.intersection(self.defense.settings)
        given = {name: value for name in names if (value := getattr(config, name)) is not None}
        given |= {"errors": self.criterion.texts()} if config.errors else {}
        # A model that is fine-tuned can meet the whole budget at once.
        ramp_share = 0 if config.init_from else self.recipe.ramp_share(config)
        ramp_steps = round(ramp_share * self.total_steps)
        return self.defense(network, config.threat, epsilon_ramp_steps=ramp_steps, **given)

    def _warped_sample(self) -> np.ndarray:
        size = min(_REVIVAL_EXAMPLES, self.examples.size)
        [batch] = dataclasses.replace(self.pipeline, batch_size=size).rest_of_epoch(0).take(1)
        return warp.transformed(
            batch["images"], batch["transforms"][:, 0], self.config.threat
        ).numpy()


def refuse_unused_settings(config: TrainConfig, names: Sequence[str]) -> None:
    """Stops a new job that is given a setting which none of these defences takes."""
    taken = {setting for name in names for setting in defenses.named(name).settings}
    for setting in sorted(_OPTIONAL_SETTINGS - taken):
        if getattr(config, setting) != getattr(TrainConfig, setting):
            raise UserError(
                f"--{setting} is no setting of the defence {' or '.join(names)}: leave it out."
            )


def make_plan(
    config: TrainConfig,
    strategy: tf.distribute.Strategy | None = None,
    earlier: Mapping[str, Any] | None = None,
) -> Plan:
    """Loads the data and fills in the recipe, or else the `earlier` settings of an older job."""
    strategy = strategy or tf.distribute.get_strategy()
    config = _resolved(config.with_defense((earlier or {}).get("defense")))
    defenses.named(config.defense)  # A mistake in its name should not wait for the data.
    config, start, source, classes = _opened(config)
    if start and start.module is not None and hardware.is_tpu(strategy):
        raise UserError(f"{start.name} runs in PyTorch, which a step on a TPU cannot call.")
    if config.threat.min_jpeg_quality and hardware.is_tpu(strategy):
        raise UserError("A step on a TPU cannot encode JPEG: give --min_jpeg_quality=0.")
    if start and start.training and config.threshold not in (None, start.own_threshold):
        raise UserError(
            f"{start.name} has another threshold built in. Leave out --threshold, or start from "
            f"the run's {saving.DROP_IN_FILE}."
        )
    if source.num_classes < 2:
        raise UserError(f"{source.name} has one class; training needs two or more.")
    sample = as_unit(source.read("train", 0, 2)[0])
    check_transforms(config.threat, sample, defenses.named(config.defense).needs_ranges)
    held_out = source.validation_size(config.validation_examples)
    examples = source.training(config.train_examples, held_out)
    config = recipes.fill_in(config, source.image_shape, examples.size, earlier)
    assert config.batch_size is not None
    replicas = strategy.num_replicas_in_sync
    batch_size = min(config.batch_size, examples.size - examples.size % replicas)
    if batch_size % replicas or not batch_size:
        raise UserError(
            f"--batch_size must be a multiple of the {replicas} replicas; got {batch_size}."
        )
    config = dataclasses.replace(config, batch_size=batch_size, validation_examples=held_out)
    may_guard = config.max_clean_drop not in (None, 1)
    count = _GUARDING_EXAMPLES if may_guard else _MONITORED_EXAMPLES
    validation = Sample.of(source, held_out, count, may_guard) if held_out else None
    known = classes.names or source.class_names or source.num_classes
    counts = _class_counts(source, examples)
    weights = class_weights(config.class_weights or (), counts, known)

    @functools.cache
    def training_images() -> TrainingImages:
        own = TrainingImages.of(examples, source.class_names or classes.names)
        return own.after(start.trained_on if start else None)

    plan = Plan(
        config,
        strategy,
        source,
        examples,
        validation,
        counts,
        weights,
        start,
        classes,
        training_images,
    )
    if plan.is_guarded and not (validation and plan.criterion.counts(validation.labels).any()):
        raise UserError(
            "Hardening needs validation images, to check that the model gets better: raise "
            "--validation_examples."
        )
    return plan


def _class_counts(source: Source, examples: Examples) -> np.ndarray:
    """Of all the training examples, or of many where only decoding them tells their labels."""
    if (labels := source.labels("train")) is None:
        batches = examples.records(0).take(_COUNTED_EXAMPLES).batch(64).map(examples.decode)
        labels = np.concatenate([batch[1] for batch in compat.without_autotuning(batches)])
    return np.bincount(labels[: examples.size], minlength=source.num_classes)


def image_shape_of(config: TrainConfig) -> tuple[int, ...]:
    """The shape of the images that a run would train on."""
    return _opened(_resolved(config))[2].image_shape


def _opened(config: TrainConfig) -> tuple[TrainConfig, Loaded | None, Source, Classes]:
    start, given = users_model(config), (config.class_names, config.class_order)
    if start and start.scales_pixels:  # A Hub model says how its pictures are sized.
        stated = {n: v for n, v in vars(config.data).items() if v != getattr(DataConfig, n, None)}
        is_held = isinstance(config.data.dataset, held.HeldData)
        config = dataclasses.replace(
            config, data=DataConfig(**stated if is_held else start.data_settings(stated))
        )
    is_scaled = not start or start.takes_plain_pixels
    scale = held.with_normalisation(config.data.dataset, config.model_config, is_scaled)[0]
    config = dataclasses.replace(config, input_mean=scale.input_mean, input_std=scale.input_std)
    source, classes = examination.open_matched(
        start, config.model_config, config.data, "validation", config.threat.background, *given
    )
    return config, start, source, classes


def _resolved(config: TrainConfig) -> TrainConfig:
    """With whole paths, and with the names that a file of classes holds."""
    init_from = config.init_from
    init_from = files.absolute(init_from) if init_from and not hub.is_name(init_from) else init_from
    network = config.network or (init_from and source_of(init_from))
    if network and network.endswith(KERAS_SUFFIXES):
        network = files.absolute(network)
    data = dataclasses.replace(config.data, dataset=files.absolute(config.data.dataset))
    names = tuple(read_class_names(config.class_names)) if config.class_names else None
    changes: dict[str, Any] = {"init_from": init_from, "network": network, "class_names": names}
    return dataclasses.replace(config, data=data, **changes)
