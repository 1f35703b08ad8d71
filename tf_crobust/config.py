"""The settings of each job. They check themselves, and import no TensorFlow."""

import dataclasses
import functools
import math
import os
import re
from typing import Any

import numpy as np

from tf_crobust import user_code
from tf_crobust.errors import UserError, check_choice, check_range
from tf_crobust.settings import REQUIRED, Settings, same_as, setting
from tf_crobust.threat import NORMS, THREATS, ThreatModel
from tf_crobust.threat.model import BUDGETS

DEFENSES = ("natural", "linf", "rt", "union", "composition", "all", "joint", "certified")
PAPER_DEFENSES = DEFENSES[:6]
# For naming the rows of studies and reports, which cannot load TensorFlow to ask the classes.
WITHOUT_BETA = ("natural", "joint")
NETWORKS = (
    "small_cnn",
    "half_width_cnn",
    "strided_cnn",
    "centring_cnn",
    "steep_centring_cnn",
    "interval_cnn",
    "centred_interval_cnn",
    "wide_interval_cnn",
    "compact_resnet",
    "pooled_resnet",
    "small_pooled_resnet",
)
KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
WIDE_RESNET = re.compile(r"wrn[-_](\d+)[-_](\d+)", re.IGNORECASE)
STRATEGIES = ("auto", "mirrored", "multi_worker", "tpu")
AAA_SCHEDULES = ("auto", "first", "second")
SAMPLES = ("auto", "first", "random")
SPLITS = ("test", "validation")
CLASS_ORDERS = ("numeric", "text")
CLASS_NAMES_HELP = "The model's classes in order, or a file of them."
CLASS_ORDER_HELP = "How the model's training sorted numbered folders."
_ERRORS_HELP = "Count only these mistakes, each TRUE:ANSWER, as in defect:ok or *:ok."
MAX_IMAGE_SIDE = 1024
MAX_CLASSES = 10_000
MAX_STUDY_ROWS = 1000
MAX_THEORY_VALUES = 2**28
MAX_SEED = 2**31 - 2

# The training settings that vary between a study's rows, and the settings that list those rows.
ROW_SETTINGS = ("defense", "beta", "seed")
GRID_SETTINGS = ("defenses", "betas", "seeds", "shard")

# It rises whenever `standard` or one of its attacks changes; see docs/attacks.md.
ATTACK_VERSION = 7
PAPER_ATTACKS = ("aaa", "pgd", "rt", "aaa_union_rt", "pgd_union_rt", "aaa_comp_rt", "pgd_comp_rt")
STUDY_ATTACKS = (*PAPER_ATTACKS, "pgd_comp_rt_kl", "joint", "standard")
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
UNION_PARTS = {"pgd_union_rt": ("pgd", "rt"), "aaa_union_rt": ("aaa", "rt")}
_ATTACKS = ("standard", "paper", "none", *ATTACK_THREATS)
THREAT_KEYS = (*NORMS, *THREATS[1:])
_RECIPES = ("fast", "fine_tuning", "paper")
_PRECISIONS = ("auto", "float32", "bfloat16", "float16")
_TUNERS = ("random", "grid", "bayesian", "hyperband")
_NETWORK_NAMES = f"{', '.join(NETWORKS)}, wrn-DEPTH-WIDTH, a .keras file or module:function"
_of_search = functools.partial(setting, defines_search=True)


def is_users_network(name: str) -> bool:
    """Whether a `--network` is not one of ours."""
    return name not in NETWORKS and not WIDE_RESNET.fullmatch(name)


def check_cell_shares(noiseless: float, upright: float) -> None:
    """Refuses shares of the certified defence's cells that add up to more than all of them."""
    check_range("noiseless_share + upright_share", noiseless + upright, 0, 1)


def largest_step(threat: ThreatModel | None) -> float:
    """The largest step of PGD that makes sense: across all pixel values, or across the ball."""
    return 2 * max(0.5, threat.epsilon) if threat and threat.norm != "linf" else 1


def _check_name(field: str, name: str, ours: tuple[str, ...]) -> None:
    if not (isinstance(name, str) and user_code.NAME.fullmatch(name)):
        check_choice(field, name, (*ours, "or module:Class"))


def _as_texts(weights: Any) -> tuple[str, ...] | None:
    """Class weights as the flag spells them, from a text, a list or a dictionary."""
    if isinstance(weights, dict):
        return tuple(f"{name}:{weight}" for name, weight in weights.items())
    return None if weights is None else tuple(map(str, np.ravel(weights)))


def _checked_errors(errors: Any) -> tuple[str, ...] | None:
    """Only their form: `Criterion.of` finds the classes."""
    if errors is None:
        return None
    texts = tuple(errors) if isinstance(errors, list | tuple | set) else (errors,)
    for text in texts:
        if not (isinstance(text, str) and ":" in text):
            raise UserError(f"--errors takes TRUE:ANSWER, such as defect:ok or *:ok; got {text!r}.")
    return texts or None


class HeldData(str):
    """A `dataset` that is arrays or a loader. As text it is the name that records keep of it."""

    given: Any
    read: Any = None
    NAME = re.compile(r"<\w+ in Python>")

    @classmethod
    def of(cls, given: Any) -> "HeldData":
        """Of a loader, of images, or of a pair of images and labels."""
        is_array = isinstance(given, tuple | list) or hasattr(given, "shape")
        data = cls(f"<{'arrays' if is_array else 'loader'} in Python>")
        data.given = given
        return data

    def __deepcopy__(self, memo: Any) -> "HeldData":
        return self


@dataclasses.dataclass(frozen=True)
class DataConfig(Settings):
    """Where the images come from; see docs/data.md.

    In Python, `dataset` may also be a loader, or a pair of images and labels.
    """

    dataset: str = setting(
        REQUIRED, "A TFDS name, mnist_5k, a folder, or a .npz, .npy or .parquet file."
    )
    data_dir: str | None = setting(None, "Where TFDS keeps its data sets.")
    manual_dir: str | None = setting(None, "Files that TFDS uses in place of downloads.")
    image_size: tuple[int, int] | None = setting(
        None, "Resize image files and TFDS images to SIDE or HEIGHTxWIDTH.", 1, MAX_IMAGE_SIDE
    )
    channels: int | None = setting(None, "Convert images to 1 or 3 channels.", choices=(1, 3))
    resize: int | None = setting(None, "Resize each image's shorter side to this, before the crop.")
    crop: int | None = setting(None, "Cut a central square of this side.", 1, MAX_IMAGE_SIDE)
    first_label: int = setting(0, "1 if the data numbers its classes from 1.", choices=(0, 1))
    interpolation: str = setting(
        "bilinear", "How to resize.", choices=("bilinear", "bicubic", "nearest")
    )
    crop_rounding: str = setting(
        "even", "How to round the crop's offset.", choices=("even", "down")
    )
    white_level: int | None = setting(None, "White in 16-bit pictures: 4095 for 12 bits.", 1, 65535)

    def __post_init__(self) -> None:
        if isinstance(self.image_size, int):
            object.__setattr__(self, "image_size", (self.image_size,) * 2)
        super().__post_init__()
        is_name = isinstance(self.dataset, str | os.PathLike)
        object.__setattr__(self, "dataset", (os.fspath if is_name else HeldData.of)(self.dataset))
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
class ModelConfig(Settings):
    """How to call a model that was not made here."""

    input_range: int | None = setting(None, "The model's white: 1 or 255.", choices=(1, 255))
    input_mean: tuple[float, ...] | None = setting(
        None, "Subtracted after that scaling; one value, or one per channel in the model's order."
    )
    input_std: tuple[float, ...] | None = setting(None, "Divides pixels after the mean.", 1e-6)
    signature: str | None = setting(None, "Which signature of a SavedModel to call.")
    output_key: str | None = setting(None, "Which of several outputs holds the class scores.")
    channels_first: bool = setting(False, "The model takes (N, C, H, W).")
    channel_order: str | None = setting(None, "The model's colour order.", choices=("rgb", "bgr"))
    background_class: bool = setting(False, "The model's first output is a class the data lacks.")
    threshold: float | None = setting(
        None, "Of two classes, the model answers class 1 above this probability.", 0, 1
    )

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "ModelConfig":
        """From those of the options that are its fields, which it removes from them."""
        names = {field.name for field in dataclasses.fields(cls)} & options.keys()
        return cls(**{name: options.pop(name) for name in names})

    @property
    def states_scale(self) -> bool:
        """Whether the user has said what scale of pixels the model takes."""
        return bool(self.input_range or self.input_mean or self.input_std)

    @property
    def threshold_logit(self) -> float:
        """How far class 1's logit must lead for that to be the answer; 0 without a threshold."""
        return math.log(self.threshold / (1 - self.threshold)) if self.threshold else 0.0

    def __post_init__(self) -> None:
        if self.output_key is not None:  # The outputs of a tuple are keyed by their index.
            object.__setattr__(self, "output_key", str(self.output_key))
        for name in ("input_mean", "input_std"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(np.ravel(getattr(self, name)).tolist()))
        super().__post_init__()
        if self.threshold is not None:
            object.__setattr__(self, "threshold", float(self.threshold))
            if not 0 < np.float32(self.threshold) < 1:
                raise UserError(
                    f"threshold is a probability, above 0 and below 1; got {self.threshold}."
                )


@dataclasses.dataclass(frozen=True)
class TrainConfig(Settings):
    """One training run. The recipe fills each field that is None; see docs/training.md."""

    data: DataConfig
    threat: ThreatModel
    defense: str = setting(
        "auto", f"{', '.join(DEFENSES)}, or module:Class; auto is all, or joint for --init_from."
    )
    beta: float = setting(6.0, "The weight of robustness against clean accuracy, in TRADES.", 0)
    recipe: str | None = setting(
        None, "Fills what is unset: fast, or fine_tuning with --init_from.", choices=_RECIPES
    )
    network: str | None = setting(None, f"{_NETWORK_NAMES}.")
    init_from: str | None = setting(
        None, "A run, a Keras file, module:function or hf://NAME, to harden."
    )
    epochs: int | None = setting(None, "Passes over the training images.", 1)
    batch_size: int | None = setting(None, "Images per step, over all replicas.", 1)
    learning_rate: float | None = setting(None, "The highest learning rate.", 0)
    weight_decay: float | None = setting(None, "The coupled (L2) weight decay.", 0)
    pgd_steps: int | None = setting(None, "Steps of the search for noise.", 1)
    pgd_step_size: float | None = setting(None, "The size of each step of the search for noise.")
    random_crop: bool | None = setting(None, "Pad by 4 and crop at random; on for colour images.")
    random_flip: bool | None = setting(None, "Mirror at random; on for colour images.")
    train_examples: int | None = setting(None, "Train on only this many images.", 1)
    validation_examples: int | None = setting(None, "Images held out: a tenth, up to 2000.", 0)
    rt_candidates: str = setting("device", "Where warps are made.", choices=("device", "pipeline"))
    precision: str = setting("auto", "auto is bfloat16 where it is native.", choices=_PRECISIONS)
    seed: int = setting(0, "Decides the weights, the data order and every draw.", 0, MAX_SEED)
    cell: float | None = setting(None, "Half the width in pixels of certified's cells.", 0, 1)
    loss_exponent: float | None = setting(
        None, "Above 0, certified gives up on hopeless cells.", 0, 1
    )
    noiseless_share: float | None = setting(
        None, "The share of certified's cells with no noise.", 0, 1
    )
    blurred_share: float | None = setting(
        None, "The share of warps that are half-pixel shifts: joint 0, certified 0.15.", 0, 1
    )
    rt_draws: int | None = setting(None, "Keep the worst of this many warps.", 1, 100)
    upright_share: float | None = setting(
        None, "The share of certified's cells with no warp.", 0, 1
    )
    input_range: int | None = same_as(ModelConfig, "input_range")
    input_mean: tuple[float, ...] | None = same_as(ModelConfig, "input_mean")
    input_std: tuple[float, ...] | None = same_as(ModelConfig, "input_std")
    channel_order: str | None = same_as(ModelConfig, "channel_order")
    output_key: str | None = same_as(ModelConfig, "output_key")
    channels_first: bool = same_as(ModelConfig, "channels_first")
    background_class: bool = same_as(ModelConfig, "background_class")
    class_names: tuple[str, ...] | None = setting(None, CLASS_NAMES_HELP)
    class_order: str | None = setting(None, CLASS_ORDER_HELP, choices=CLASS_ORDERS)
    threshold: float | None = same_as(ModelConfig, "threshold")
    errors: tuple[str, ...] | None = setting(None, _ERRORS_HELP)
    class_weights: tuple[str, ...] | None = setting(
        None, "balanced if unset, none, a number for each class, or pairs such as defect:5."
    )
    max_clean_drop: float | None = setting(
        None, "The clean accuracy that --init_from may cost: 0.05. 1 keeps the last weights.", 0, 1
    )
    keep_frozen: bool | None = setting(None, "Do not train a model's frozen layers.")
    forget_absent_classes: bool = setting(False, "Harden on data that lacks some of the classes.")

    def with_defense(self, usual: str | None = None) -> "TrainConfig":
        """With `usual`, or else the best defence for the other settings, in place of `auto`."""
        is_trades = not self.init_from or self.recipe == "paper" or self.beta != TrainConfig.beta
        chosen = usual or ("all" if is_trades else "joint")
        return dataclasses.replace(self, defense=chosen) if self.defense == "auto" else self

    @property
    def model_config(self) -> ModelConfig:
        """What the user has said of their network's inputs and outputs."""
        return ModelConfig.taken_from(dict(vars(self)))

    def __post_init__(self) -> None:
        for name in ("input_mean", "input_std", "threshold"):
            object.__setattr__(self, name, getattr(self.model_config, name))
        object.__setattr__(self, "errors", _checked_errors(self.errors))
        if isinstance(self.class_names, str | os.PathLike):
            object.__setattr__(self, "class_names", (os.fspath(self.class_names),))
        object.__setattr__(self, "class_weights", _as_texts(self.class_weights))
        super().__post_init__()
        _check_name("defense", self.defense, ("auto", *DEFENSES))
        if self.max_clean_drop is not None and not self.init_from:
            raise UserError("--max_clean_drop is measured against --init_from: give that too.")
        check_cell_shares(self.noiseless_share or 0, self.upright_share or 0)
        check_range("pgd_step_size", self.pgd_step_size, 0, largest_step(self.threat))
        network = self.network
        is_code = network and (
            network.endswith(KERAS_SUFFIXES) or user_code.NAME.fullmatch(network)
        )
        if network and is_users_network(network) and not (is_code or network == self.init_from):
            raise UserError(f"network must be {_NETWORK_NAMES}; got {network!r}.")


@dataclasses.dataclass(frozen=True)
class AttackConfig(Settings):
    """Which attacks and proofs run, and how hard; see docs/attacks.md and docs/proofs.md.

    `attacks` also takes `Attack` objects. Breaks are confirmed in float32 at any `precision`.
    """

    attacks: tuple[Any, ...] = _of_search(("standard",), f"{', '.join(_ATTACKS)}, or module:Class.")
    threats: tuple[str, ...] = _of_search(
        THREATS, "The threats for standard and for proofs.", choices=THREAT_KEYS
    )
    effort: float = _of_search(1.0, "Scales the work of every attack but pgd and rt.", 0.01, 100)
    pgd_steps: int = _of_search(40, "The steps of the pgd attacks.", 1)
    pgd_step_size: float | None = _of_search(
        None, "pgd's step; if unset, ε/30 at 40 or more.", 1e-9, 1
    )
    aaa_schedule: str = _of_search(
        "auto", "Force one of aaa's two schedules.", choices=AAA_SCHEDULES
    )
    eot_samples: int = _of_search(
        8, "Draws of a randomised model to average each gradient over.", 1
    )
    curves: tuple[str, ...] = setting(
        (), f"Find the least {', '.join(BUDGETS)} or own parameter that breaks each image."
    )
    batch_size: int = setting(128, "The most images in one pass, over all replicas.", 1, 65_536)
    seed: int = setting(0, "Decides the attacks' random draws.", 0, MAX_SEED)
    certify: bool = setting(False, "Also prove examples robust, for a lower bound.")
    cells: int = setting(200_000, "The most cells that one example's proofs may cost.", 1, 10**8)
    attack_proved: bool = setting(False, "Attack the proved examples too, to check the proofs.")
    precision: str = setting(
        "auto", "auto lets standard search in bfloat16 if quicker.", choices=("auto", "float32")
    )
    pixel_levels: int | None = _of_search(
        None, "Count only breaks that survive rounding to so many levels, such as 256.", 2, 65_536
    )
    errors: tuple[str, ...] | None = _of_search(None, _ERRORS_HELP)
    random_draws: int | None = setting(
        None, "Random changes of each image: if unset, 2 to 16; 0 gives no figure.", 0, 10_000
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "errors", _checked_errors(self.errors))
        for field in ("attacks", "threats", "curves"):
            given = getattr(self, field)
            items = [given] if isinstance(given, str) or hasattr(given, "run") else given
            unique: list[Any] = []
            for item in items:
                for each in PAPER_ATTACKS if (field, item) == ("attacks", "paper") else [item]:
                    unique += [] if isinstance(each, str) and each in unique else [each]
            object.__setattr__(self, field, tuple(unique))
        for field, choices in (("attacks", _ATTACKS), ("threats", THREAT_KEYS)):
            if not getattr(self, field):
                raise UserError(f"{field} is empty: name at least one of {', '.join(choices)}.")
        for attack in self.attacks:
            if not hasattr(attack, "run"):
                _check_name("attacks", attack, _ATTACKS)
        super().__post_init__()


@dataclasses.dataclass(frozen=True)
class TuneConfig(Settings):
    """A search over β; see docs/tuning.md."""

    tuner: str = setting("bayesian", "Which of keras-tuner's searches to run.", choices=_TUNERS)
    max_trials: int = setting(8, "The most trials; a grid has this many points.", 1, 1000)
    objective: str = setting("composition", "The threat that scores a trial.", choices=THREAT_KEYS)
    min_beta: float = setting(0.5, "The low end of the search, on a log scale.", 1e-3)
    max_beta: float = setting(16.0, "The high end of the search.")
    tune_learning_rate: bool = setting(False, "Also search from a quarter to 4 times the rate.")
    min_clean_accuracy: float = setting(0.0, "A trial below this fraction cannot win.", 0, 1)
    num_examples: int = setting(500, "Images that score a trial, and the winner.", 1)
    effort: float = setting(1.0, "Scales the work of the attack that scores trials.", 0.01, 100)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("max_beta", self.max_beta, self.min_beta)


@dataclasses.dataclass(frozen=True)
class StudyConfig(Settings):
    """The rows of a study, and how each is attacked; see docs/studies.md."""

    defenses: tuple[str, ...] = setting(PAPER_DEFENSES, "NAME at every β, or NAME:BETA at one.")
    betas: tuple[float, ...] = setting((1.0, 3.0, 6.0), "The values of β.", 0)
    seeds: tuple[int, ...] = setting((0,), "Each row's seeds; if unset, --seed's.", 0, MAX_SEED)
    shard: str = setting("1/1", "I/N works on the I-th of every N rows, counting from 1.")
    num_examples: int | None = setting(None, "Attack only so many test images.", 1)
    effort: float = same_as(AttackConfig, "effort")
    attack_pgd_steps: int = same_as(AttackConfig, "pgd_steps")
    attack_pgd_step_size: float | None = same_as(AttackConfig, "pgd_step_size")
    stability_examples: int = setting(128, "Images for the figures; 0 draws none.", 0, 4096)
    attacks: tuple[str, ...] | None = setting(
        None, "If unset: paper,pgd_comp_rt_kl,joint,standard."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("defenses", "betas", "seeds"):
            if not len(getattr(self, name)):
                raise UserError(f"{name} is empty: give at least one.")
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
class TheoryConfig(Settings):
    """The theorem's experiment; see docs/theory.md."""

    dimension: int = setting(1024, "d, the number of features.", 2, 2**20)
    p: float = setting(0.9, "How often the strong feature agrees with the label.", 0.5, 1)
    eta: float | None = setting(None, "η, a weak feature's mean; 3/√d if unset. ε = 2η.", 1e-6, 100)
    swaps: tuple[int, ...] = setting((), "Each N, the places that RT reaches; up to 48 if unset.")
    train_examples: int = setting(10_000, "Examples to train on.")
    test_examples: int = setting(20_000, "Fresh examples to attack.")
    seed: int = setting(0, "Decides the examples.", 0, MAX_SEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("train_examples", "test_examples"):
            check_range(name, getattr(self, name), 1, MAX_THEORY_VALUES // self.dimension)
        for count in self.swaps:
            check_range("swaps", count, 0, self.dimension - 1)
        usual = [count for count in (0, 1, 2, 4, 8, 16, 24, 48) if count < self.dimension]
        object.__setattr__(self, "swaps", tuple(sorted(set(self.swaps or usual))))
        object.__setattr__(self, "eta", self.eta or 3 / math.sqrt(self.dimension))
