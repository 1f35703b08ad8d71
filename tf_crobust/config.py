"""The settings of each job. They check themselves, and import no TensorFlow."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from tf_crobust import user_code
from tf_crobust.errors import UserError, check_choice, check_range
from tf_crobust.threat import NORMS, THREATS, ThreatModel

DEFENSES = ("natural", "linf", "rt", "union", "composition", "all", "joint", "certified")
PAPER_DEFENSES = DEFENSES[:6]
# Numbers from 0 to 1. The joint defence takes the first too.
CERTIFIED_SETTINGS = ("blurred_share", "cell", "loss_exponent", "noiseless_share", "upright_share")
# The settings of training that only some defences take.
DEFENSE_SETTINGS = ("beta", "pgd_steps", "pgd_step_size", "rt_draws", *CERTIFIED_SETTINGS)
WITHOUT_BETA = ("natural", "joint")
NETWORKS = (
    "small_cnn",
    "half_width_cnn",
    "strided_cnn",
    "centring_cnn",
    "steep_centring_cnn",
    "interval_cnn",
    "wide_interval_cnn",
    "compact_resnet",
)
WIDE_RESNET = re.compile(r"wrn[-_](\d+)[-_](\d+)", re.IGNORECASE)
FACTORY = user_code.NAME
RECIPES = ("fast", "paper")
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
STRATEGIES = ("auto", "mirrored", "multi_worker", "tpu")
TUNERS = ("random", "grid", "bayesian", "hyperband")
AAA_SCHEDULES = ("auto", "first", "second")
SAMPLES = ("first", "random")
SPLITS = ("test", "validation")
CHANNEL_ORDERS = ("rgb", "bgr")
CLASS_ORDERS = ("numeric", "text")
MAX_IMAGE_SIDE = 1024
MAX_CLASSES = 10_000
MAX_STUDY_ROWS = 1000
MAX_STABILITY_EXAMPLES = 4096
MAX_THEORY_VALUES = 2**28
MAX_CELLS = 100_000_000
MAX_RT_DRAWS = 100
MAX_SEED = 2**31 - 2

# What differs among the rows of a study, and what only says which rows there are.
ROW_SETTINGS = ("defense", "beta", "seed")
GRID_SETTINGS = ("defenses", "betas", "seeds", "shard")

# It rises whenever `standard` or one of its attacks changes; see docs/evaluation.md.
ATTACK_VERSION = 5
PAPER_ATTACKS = ("aaa", "pgd", "rt", "aaa_union_rt", "pgd_union_rt", "aaa_comp_rt", "pgd_comp_rt")
STUDY_ATTACKS = (*PAPER_ATTACKS, "pgd_comp_rt_kl", "joint")
# The threat that each named attack stays within. Flags are checked against it before TensorFlow
# loads; `attacks/registry.py` has the attacks themselves.
ATTACK_THREATS = {
    **dict.fromkeys(("pgd", "aaa", "apgd", "square"), "linf"),
    **dict.fromkeys(("rt", "rt_refined"), "rt"),
    **dict.fromkeys(("pgd_union_rt", "aaa_union_rt"), "union"),
    **dict.fromkeys(
        ("pgd_comp_rt", "aaa_comp_rt", "pgd_comp_rt_kl", "aaa_comp_rt_kl", "joint"), "composition"
    ),
}


def check_cell_shares(noiseless: float, upright: float) -> None:
    """Refuses shares of the certified defence's cells that add up to more than all of them."""
    check_range("noiseless_share + upright_share", noiseless + upright, 0, 1)


def largest_step(threat: ThreatModel | None) -> float:
    """The largest step of PGD that makes sense: across all pixel values, or across the ball."""
    return 2 * max(0.5, threat.epsilon) if threat and threat.norm != "linf" else 1


def _check_name(setting: str, name: str, ours: tuple[str, ...]) -> None:
    if not (isinstance(name, str) and user_code.NAME.fullmatch(name)):
        check_choice(setting, name, (*ours, "or module:Class"))


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """Where the images come from.

    Args:
        dataset: a TFDS name or built folder, `mnist_5k`, an `.npz`, or a folder of images.
        data_dir: where TFDS keeps its data sets.
        manual_dir: files that TFDS uses in place of downloads.
        image_size: (height, width) to resize to.
        channels: 1 or 3, to convert images to.
        resize: the length that each image's shorter side is resized to, with its shape kept.
        crop: the side of the square that is then cut from the centre.
        first_label: 0 or 1, the number that arrays, tables and folders give the first class.
    """

    dataset: str
    data_dir: str | None = None
    manual_dir: str | None = None
    image_size: tuple[int, int] | None = None
    channels: int | None = None
    resize: int | None = None
    crop: int | None = None
    first_label: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "dataset", str(self.dataset))
        for side in self.image_size or ():
            check_range("image_size", side, 1, MAX_IMAGE_SIDE)
        if self.channels not in (None, 1, 3):
            raise UserError(f"channels must be 1 or 3; got {self.channels}.")
        if self.first_label not in (0, 1):
            raise UserError(f"first_label must be 0 or 1; got {self.first_label}.")
        check_range("crop", self.crop, 1, MAX_IMAGE_SIDE)
        check_range("resize", self.resize, self.crop or 1, 4 * MAX_IMAGE_SIDE)
        if self.resize and not self.crop:
            raise UserError("--resize keeps each image's shape, so it needs --crop as well.")
        if self.crop and self.image_size:
            raise UserError("Give --image_size, which stretches, or --crop, but not both.")

    @property
    def final_size(self) -> tuple[int, int] | None:
        """The (height, width) that images are brought to, if any."""
        return (self.crop, self.crop) if self.crop else self.image_size


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """One training run. The recipe fills each field that is None; see docs/training.md."""

    data: DataConfig
    threat: ThreatModel
    defense: str = "all"
    beta: float = 6.0
    recipe: str = "fast"
    network: str | None = None
    init_from: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    pgd_steps: int | None = None
    pgd_step_size: float | None = None
    random_crop: bool | None = None
    random_flip: bool | None = None
    train_examples: int | None = None
    validation_examples: int | None = None
    rt_candidates: str = "device"
    precision: str = "auto"
    seed: int = 0
    cell: float | None = None
    loss_exponent: float | None = None
    noiseless_share: float | None = None
    blurred_share: float | None = None
    rt_draws: int | None = None
    upright_share: float | None = None
    input_range: int | None = None
    input_mean: tuple[float, ...] | None = None
    input_std: tuple[float, ...] | None = None
    channel_order: str | None = None

    @property
    def model_config(self) -> "ModelConfig":
        """What the network, if it is the user's, is said to take."""
        scale = self.input_range, self.input_mean, self.input_std
        return ModelConfig(*scale, channel_order=self.channel_order)

    def __post_init__(self) -> None:
        for name in ("input_mean", "input_std"):
            object.__setattr__(self, name, getattr(self.model_config, name))
        _check_name("defense", self.defense, DEFENSES)
        for name in CERTIFIED_SETTINGS:
            check_range(name, getattr(self, name), 0, 1)
        check_cell_shares(self.noiseless_share or 0, self.upright_share or 0)
        check_choice("recipe", self.recipe, RECIPES)
        check_choice("precision", self.precision, PRECISIONS)
        check_choice("rt_candidates", self.rt_candidates, ("device", "pipeline"))
        for name in ("epochs", "batch_size", "pgd_steps", "train_examples"):
            check_range(name, getattr(self, name), 1)
        for name in ("beta", "learning_rate", "weight_decay", "validation_examples"):
            check_range(name, getattr(self, name), 0)
        check_range("pgd_step_size", self.pgd_step_size, 0, largest_step(self.threat))
        check_range("rt_draws", self.rt_draws, 1, MAX_RT_DRAWS)
        check_range("seed", self.seed, 0, MAX_SEED)
        network = self.network
        if network and not (
            network in NETWORKS
            or network.endswith(".keras")
            or WIDE_RESNET.fullmatch(network)
            or FACTORY.fullmatch(network)
        ):
            raise UserError(
                f"network must be {', '.join(NETWORKS)}, wrn-DEPTH-WIDTH, a .keras file or "
                f"module:function; got {network!r}."
            )


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """How to call a model that was not made here.

    Args:
        input_range: 1 or 255, the value of white that the model expects.
        input_mean: subtracted after that scaling; one value, or one per channel.
        input_std: then divided by.
        signature: which signature of a SavedModel to call.
        output_key: which of several outputs holds the class scores.
        channels_first: the model takes (N, C, H, W).
        channel_order: `rgb` or `bgr`. The mean and the deviation are in this order.
        background_class: the model's first output is a class that the data lacks.
    """

    input_range: int | None = None
    input_mean: tuple[float, ...] | None = None
    input_std: tuple[float, ...] | None = None
    signature: str | None = None
    output_key: str | None = None
    channels_first: bool = False
    channel_order: str | None = None
    background_class: bool = False

    @property
    def states_scale(self) -> bool:
        """Whether the user has said what scale of pixels the model takes."""
        return bool(self.input_range or self.input_mean or self.input_std)

    def __post_init__(self) -> None:
        if self.output_key is not None:  # A tuple's outputs go by their places.
            object.__setattr__(self, "output_key", str(self.output_key))
        if self.channel_order is not None:
            check_choice("channel_order", self.channel_order, CHANNEL_ORDERS)
        if self.input_range not in (None, 1, 255):
            raise UserError(f"input_range must be 1 or 255; got {self.input_range}.")
        for name in ("input_mean", "input_std"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(np.ravel(getattr(self, name)).tolist()))
        for value in self.input_std or ():
            check_range("input_std", value, 1e-6)


@dataclasses.dataclass(frozen=True)
class AttackConfig:
    """Which attacks and proofs run, and how hard; see docs/evaluation.md and docs/proofs.md.

    Args:
        attacks: names, `module:Class` for an attack of your own, or `Attack` objects.
        threats: those that `standard` and the proofs are for.
        effort: scales the work of every attack but `pgd` and `rt`.
        eot_samples: draws of a randomised model to average each gradient over.
        curves: `epsilon`, `rotation` or both, for the accuracy at smaller budgets.
        batch_size: the most images in one pass, over all replicas.
        certify: also prove examples robust, within `cells` cells each.
        attack_proved: attack the proved examples too, as a check on the proofs.
        precision: `auto` lets `standard` search in bfloat16 where that is quicker, and `float32`
            forbids it. Breaks are always confirmed in float32.
        pixel_levels: count only breaks that survive rounding to so many levels, such as 256.
    """

    attacks: tuple[Any, ...] = ("standard",)
    threats: tuple[str, ...] = THREATS
    effort: float = 1.0
    pgd_steps: int = 40
    pgd_step_size: float | None = None
    aaa_schedule: str = "auto"
    eot_samples: int = 8
    curves: tuple[str, ...] = ()
    batch_size: int = 128
    seed: int = 0
    certify: bool = False
    cells: int = 200_000
    attack_proved: bool = False
    precision: str = "auto"
    pixel_levels: int | None = None

    def __post_init__(self) -> None:
        for field, choices in (
            ("attacks", ("standard", "paper", "none", *ATTACK_THREATS)),
            ("threats", (*NORMS, *THREATS[1:])),
            ("curves", ("epsilon", "rotation")),
        ):
            given = getattr(self, field)
            items = [given] if isinstance(given, str) or hasattr(given, "run") else list(given)
            if not items and field != "curves":
                raise UserError(f"{field} is empty: name at least one of {', '.join(choices)}.")
            spelt_out: list[Any] = []
            for item in items:
                if field != "attacks":
                    check_choice(field, item, choices)
                elif not hasattr(item, "run"):
                    _check_name(field, item, choices)
                for each in PAPER_ATTACKS if item == "paper" else [item]:
                    spelt_out += [] if each in spelt_out else [each]
            object.__setattr__(self, field, tuple(spelt_out))
        check_choice("precision", self.precision, ("auto", "float32"))
        check_range("pixel_levels", self.pixel_levels, 2, 65_536)
        check_choice("aaa_schedule", self.aaa_schedule, AAA_SCHEDULES)
        check_range("effort", self.effort, 0.01, 100)
        check_range("cells", self.cells, 1, MAX_CELLS)
        check_range("pgd_step_size", self.pgd_step_size, 1e-9, 1)
        check_range("batch_size", self.batch_size, 1, 65_536)
        check_range("seed", self.seed, 0, MAX_SEED)
        for name in ("pgd_steps", "eot_samples"):
            check_range(name, getattr(self, name), 1)


@dataclasses.dataclass(frozen=True)
class TuneConfig:
    """A search over β; see docs/tuning.md."""

    tuner: str = "bayesian"
    max_trials: int = 8
    objective: str = "composition"
    min_beta: float = 0.5
    max_beta: float = 16.0
    tune_learning_rate: bool = False
    min_clean_accuracy: float = 0.0
    num_examples: int = 500
    effort: float = 1.0

    def __post_init__(self) -> None:
        check_choice("tuner", self.tuner, TUNERS)
        check_choice("objective", self.objective, (*NORMS, *THREATS[1:]))
        check_range("max_trials", self.max_trials, 1, 1000)
        check_range("min_beta", self.min_beta, 1e-3)
        check_range("max_beta", self.max_beta, self.min_beta)
        check_range("min_clean_accuracy", self.min_clean_accuracy, 0, 1)
        check_range("num_examples", self.num_examples, 1)
        check_range("effort", self.effort, 0.01, 100)


@dataclasses.dataclass(frozen=True)
class StudyConfig:
    """The rows of a study, and how each is attacked; see docs/studies.md.

    Args:
        defenses: a name stands for a row at each of `betas`, and `NAME:BETA` for one row.
        shard: `I/N` takes the I-th of every N rows, counting from 1.
        attacks: their names. By default the paper's seven, `pgd_comp_rt_kl` and `joint`.
    """

    defenses: tuple[str, ...] = PAPER_DEFENSES
    betas: tuple[float, ...] = (1.0, 3.0, 6.0)
    seeds: tuple[int, ...] = (0,)
    shard: str = "1/1"
    num_examples: int | None = None
    effort: float = 1.0
    attack_pgd_steps: int = 40
    attack_pgd_step_size: float | None = None
    stability_examples: int = 128
    attacks: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("defenses", "betas", "seeds"):
            if not len(getattr(self, name)):
                raise UserError(f"{name} is empty: give at least one.")
        for seed in self.seeds:
            check_range("seeds", seed, 0, MAX_SEED)
        check_range("num_examples", self.num_examples, 1)
        check_range("stability_examples", self.stability_examples, 0, MAX_STABILITY_EXAMPLES)
        self.attack_config()
        if not self.points_of_shard():
            raise UserError(f"Shard {self.shard} is empty: there are {len(self.points())} rows.")

    def attack_config(self) -> AttackConfig:
        """The attacks that every row meets."""
        return AttackConfig(
            STUDY_ATTACKS if self.attacks is None else self.attacks,
            effort=self.effort,
            pgd_steps=self.attack_pgd_steps,
            pgd_step_size=self.attack_pgd_step_size,
        )

    def points(self) -> list[tuple[str, float, int]]:
        """(defence, β, seed) for each row. A defence without a β has one row a seed."""
        pairs: dict[tuple[str, float], None] = {}
        for item in self.defenses:
            defense, colon, only = (part.strip() for part in item.partition(":"))
            if only.partition(":")[0].isidentifier() and defense not in DEFENSES:
                own, colon, only = only.partition(":")
                defense = f"{defense}:{own}"
            _check_name("defenses", defense, DEFENSES)
            if colon and not re.fullmatch(r"\d+\.?\d*|\.\d+", only):
                raise UserError(f"defenses takes NAME or NAME:BETA, such as all:6; got {item!r}.")
            for beta in [float(only)] if colon else self.betas:
                check_range("betas", beta, 0)
                pairs[defense, 0.0 if defense in WITHOUT_BETA else float(beta)] = None
        seeds = dict.fromkeys(self.seeds)
        if len(pairs) * len(seeds) > MAX_STUDY_ROWS:
            raise UserError(f"A study has at most {MAX_STUDY_ROWS:,} rows: give fewer of each.")
        return [(*pair, seed) for seed in seeds for pair in pairs]

    def points_of_shard(self) -> list[tuple[str, float, int]]:
        """Those of `points` that this shard works on."""
        parts = re.fullmatch(r"(\d+)/(\d+)", self.shard)
        if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
            raise UserError(f"shard is I/N with I from 1 to N, such as 1/4; got {self.shard!r}.")
        return self.points()[int(parts[1]) - 1 :: int(parts[2])]


@dataclasses.dataclass(frozen=True)
class TheoryConfig:
    """The theorem's experiment; see docs/theory.md. η is 3/√d unless it is given."""

    dimension: int = 1024
    p: float = 0.9
    eta: float | None = None
    swaps: tuple[int, ...] = ()
    train_examples: int = 10_000
    test_examples: int = 20_000
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("dimension", self.dimension, 2, 2**20)
        check_range("p", self.p, 0.5, 1)
        check_range("eta", self.eta, 1e-6, 100)
        check_range("seed", self.seed, 0, MAX_SEED)
        for name in ("train_examples", "test_examples"):
            check_range(name, getattr(self, name), 1, MAX_THEORY_VALUES // self.dimension)
        for count in self.swaps:
            check_range("swaps", count, 0, self.dimension - 1)
        usual = [count for count in (0, 1, 2, 4, 8, 16, 24, 48) if count < self.dimension]
        object.__setattr__(self, "swaps", tuple(sorted(set(self.swaps or usual))))
        object.__setattr__(self, "eta", self.eta or 3 / math.sqrt(self.dimension))
