"""Export training steps and an attack's call, as they compile for a GPU.

python -m benchmarks.portable.export --bundle=runs/bundle
"""

import argparse
import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tf_crobust as cr
from benchmarks.portable import bundle
from tf_crobust import defenses
from tf_crobust.attacks import ascent
from tf_crobust.attacks.engine import pool
from tf_crobust.attacks.engine.slots import Start
from tf_crobust.attacks.engine.stage import Stage
from tf_crobust.models.attacked import model_for_attacks
from tf_crobust.models.classifier import Classifier
from tf_crobust.models.loading import load
from tf_crobust.runtime import compat, hardware, memory
from tf_crobust.training.plan import Plan, make_plan

NETWORKS = ("small_cnn", "wrn-34-10")
_CHECKED_BATCH = 3


class _ExportedError(Exception):
    """Ends an attack once its call has been written."""


@contextlib.contextmanager
def as_for_a_gpu() -> Iterator[None]:
    with mock.patch.multiple(hardware, has_accelerator=lambda: True, wants_xla=lambda: True):
        yield


class Program:
    """A function of tensors under XLA. Its inputs are its arguments, and then what it captures."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
            return tf.nest.flatten(function(*tf.nest.pack_sequence_as(arguments, tensors)))

        self.arguments = [np.asarray(argument) for argument in tf.nest.flatten(arguments)]
        specs = [tf.TensorSpec(array.shape, array.dtype) for array in self.arguments]
        self._function = tf.function(flat, jit_compile=True, autograph=False)
        traced = self._function.get_concrete_function(*specs)
        variables = {id(variable.handle): variable for variable in traced.variables}
        self.captured = [variables.get(id(handle), handle) for handle in traced.captured_inputs]
        text = self._function.experimental_get_compiler_ir(*specs)(stage="stablehlo")
        # A GPU's plugin takes StableHLO alone, whose conversion to the same type is a copy.
        self.text = text.replace(" = mhlo.copy ", " = stablehlo.convert ")
        inputs = re.findall(r"@main\((.*?)\) ->", self.text)[0].split("%arg")[1:]
        assert len(inputs) == len(self.inputs()), "XLA took an input for a constant."
        aliases = re.findall(r"number = (\d+) : i64}, output_index = array<i64: (\d+)>", self.text)
        # For each output that is the new value of a variable, the place of that among the inputs.
        self.updates = {int(output): int(place) for place, output in aliases}

    def inputs(self) -> list[np.ndarray]:
        return [*self.arguments, *(np.asarray(value.numpy()) for value in self.captured)]

    def outputs(self) -> list[np.ndarray]:
        """Runs it in TensorFlow."""
        results = [
            np.asarray(result) for result in self._function(*map(tf.constant, self.arguments))
        ]
        now = self.inputs()
        return results + [now[place] for _, place in sorted(self.updates.items())]

    def write(self, folder: Path, name: str, checked: bool, **facts: Any) -> None:
        """Its weights become the random ones that the bundle can make again."""
        first = len(self.arguments)
        stored = [*self.arguments, *map(bundle.packed, self.inputs()[first:])]
        for place, value in enumerate(self.captured, first):
            if isinstance(value, tf.Variable):
                value.assign(bundle.unpacked(stored[place], place))
            else:
                stored[place] = value.numpy()
        arrays = {f"input_{place}": array for place, array in enumerate(stored)}
        for place, output in enumerate(self.outputs() if checked else ()):
            arrays[f"output_{place}"] = bundle.sampled(output)
        bundle.write_program(folder, name, self.text)
        bundle.write_arrays(folder / f"{name}.npz", arrays)
        record = {"updates": list(self.updates.items()), "stalls": stalls(self.text), **facts}
        bundle.write_json(folder / f"{name}.json", record)
        print(name, record["stalls"], flush=True)


def stalls(text: str) -> dict[str, int]:
    """Counts what could stall a GPU."""
    ops = Counter(re.findall(r"stablehlo\.(\w+)", text))
    convolutions = re.findall(r"stablehlo\.convolution.*-> tensor<.*x(\w+)>", text)
    return {
        "host_calls": sum(
            ops[name] for name in ("custom_call", "infeed", "outfeed", "send", "recv")
        ),
        "dynamic_shapes": len(re.findall(r"tensor<[\dx]*\?", text)),
        "scatters": ops["scatter"],
        "float32_convolutions": convolutions.count("f32") * ("bf16" in convolutions),
    }


def with_random_head(network: keras.Model) -> keras.Model:
    """Our networks start with a last layer of zeros, through which no gradient would pass."""
    kernel = network.weights[-2]
    kernel.assign(np.random.default_rng(0).normal(0, 0.1, kernel.shape).astype(np.float32))
    return network


def training_step(plan: Plan, batch_size: int) -> tuple[Program, defenses.Defense]:
    """The trainer's step on one device, which also draws its transforms."""
    model = plan.build_model()
    compat.optimizer_variables(model.optimizer, model.network.trainable_weights)

    def step(pixels: tf.Tensor, labels: tf.Tensor, number: tf.Tensor) -> list[tf.Tensor]:
        figures = model.update(defenses.Batch(tf.cast(pixels, tf.float32) / 255, labels), number)
        return [tf.reduce_mean(figures[name]) for name in ("loss", "accuracy")]

    return Program(step, *plan.source.read("train", 0, batch_size), np.int32(0)), model


def export_steps(
    folder: Path, network: str, names: list[str], batch_size: int, steps: dict[str, int | None]
) -> None:
    """Each step at full size in bfloat16, to time, and on a few images in float32, to check.

    Args:
        steps: those of PGD at each precision, or None for the recipe's.
    """
    colour = network.startswith("wrn")
    rng, threat = np.random.default_rng(0), cr.ThreatModel(0.031 if colour else 0.3)
    data = cr.DataConfig(str(folder / "pixels.npz") if colour else "mnist_5k")
    if colour:
        pixels = rng.integers(256, size=(batch_size + 10, 32, 32, 3), dtype=np.uint8)
        bundle.write_arrays(folder / "pixels.npz", {"x": pixels, "y": np.arange(len(pixels)) % 10})
    for defense in names:
        is_certified = defense == "certified"
        if is_certified and colour:  # It trains networks of its own.
            continue
        recipe, chosen = ("fast", None) if is_certified else ("paper", network)
        config = cr.TrainConfig(data, threat, defense, 6.0, recipe, chosen, validation_examples=0)
        whole = make_plan(config)
        for size, precision in ((_CHECKED_BATCH, "float32"), (batch_size, "bfloat16")):
            name, checked = f"step_{network}_{defense}_{precision}", precision == "float32"
            plan = whole.with_settings(
                precision=precision, pgd_steps=steps[precision] or whole.config.pgd_steps
            )
            facts = {key: getattr(plan.config, key) for key in ("defense", "network", "pgd_steps")}
            # One step of so large a network takes minutes on a CPU, so only one defence is checked.
            if (
                not (checked and colour and defense != "all")
                and not (folder / f"{name}.json").exists()
            ):
                products = hardware.full_precision() if checked else contextlib.nullcontext()
                with memory.releasing_graphs(), products:
                    program, model = training_step(plan, size)
                    with_random_head(model.network)
                    program.write(folder, name, checked, batch_size=size, **facts)


def export_attack(
    folder: Path, images: np.ndarray, labels: np.ndarray, slots: int, steps: int
) -> None:
    """One call of `standard`'s ascent in the transform and the noise."""
    keras.utils.set_random_seed(0)
    threat = cr.ThreatModel(0.3)
    network = with_random_head(cr.networks.small_cnn(images.shape[1:], 10))
    model = model_for_attacks(Classifier(load(network), cr.ModelConfig(), images, labels), threat)
    stage = Stage(pool.Pool(model, slots), images, labels, threat, cr.AttackConfig())
    examples, compiled = np.arange(len(images)), pool.Pool._call

    def exporting(self: pool.Pool, kernels: Any) -> Any:
        def call(inputs: Any, state: Any) -> Any:
            def margins(*given: Any) -> Any:
                return compiled(self, kernels)(*given)["best_margin"]

            Program(margins, inputs, state).write(folder, "attack", True, batch_size=slots)
            raise _ExportedError

        return call

    with mock.patch.object(pool.Pool, "_call", exporting), contextlib.suppress(_ExportedError):
        field = stage.candidates(examples, stage.starts(examples), Start.RANDOM)
        ascent.ascend(stage, field, steps, move=0.06)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--networks", nargs="*", default=NETWORKS)
    parser.add_argument("--defenses", nargs="*", default=list(defenses.BY_NAME))
    parser.add_argument("--batch_size", type=int, default=128)
    parser.add_argument("--pgd_steps", type=int, help="fewer than the paper's, for a quick trial")
    # Each signed step turns a difference in rounding into a larger one in the image.
    parser.add_argument("--checked_pgd_steps", type=int, default=1, help="0 for the paper's")
    args = parser.parse_args()
    steps = {"float32": args.checked_pgd_steps, "bfloat16": args.pgd_steps}
    digits = cr.data.open_source(cr.DataConfig("mnist_5k")).first("test", args.batch_size)
    # As in an evaluation. Otherwise a GPU would round float32 products to TF32, and a CPU not.
    with as_for_a_gpu(), hardware.full_precision():
        export_attack(args.bundle, *digits, args.batch_size, args.pgd_steps or 15)
    with as_for_a_gpu():
        for network in args.networks:
            export_steps(args.bundle, network, args.defenses, args.batch_size, steps)


if __name__ == "__main__":
    main()
