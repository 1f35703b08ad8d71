"""Train as `crobust train` does, and compare moving averages of the weights with the last ones.

It takes the flags of that verb, and saves `average-STEPS.keras` for each span of steps. The run
itself is unchanged. Checkpoints lack the averages, so a resumed run begins them again.
"""

import functools
import sys
from typing import Any

import tensorflow as tf

import tf_crobust as cr
from benchmarks.record import RESULTS, Record
from pipelines import program, shared_flags, train
from tf_crobust.store import files, saving
from tf_crobust.training.plan import make_plan
from tf_crobust.training.run import run_plan

# The share of the run over which each average forgets.
SPANS = (0.03, 0.15)
VALIDATION_IMAGES = 500

FLAGS = train.FLAGS
FLAGS.define("output", str, str(RESULTS / "weight_averaging.json"), "The file of figures.")


def train_with_averages(config: cr.TrainConfig, folder: str) -> None:
    plan = make_plan(config)
    model = plan.build_model()
    averages = {
        round(span * plan.total_steps): list(map(tf.Variable, model.network.get_weights()))
        for span in SPANS
    }
    updates, update = tf.Variable(0.0), model.update

    def update_and_average(*arguments: Any) -> dict[str, tf.Tensor]:
        figures = update(*arguments)
        done = updates.assign_add(1.0)
        for steps, average in averages.items():
            for mean, weight in zip(average, model.network.weights, strict=True):
                mean.assign_add((tf.convert_to_tensor(weight) - mean) / tf.minimum(done, steps))
        return figures

    model.update = update_and_average  # type: ignore[method-assign, assignment]
    network = run_plan(plan, model, folder)
    for steps, average in averages.items() if updates > 0 else ():
        network.set_weights([mean.numpy() for mean in average])
        saving.save_keras(network, files.join(folder, f"average-{steps}.keras"))


def validation_figures(model: str, config: cr.TrainConfig) -> dict[str, float]:
    found = cr.evaluate_dataset(
        model,
        vars(config.data),
        vars(config.threat),
        cr.AttackConfig(attacks=("joint",)),
        split="validation",
        num_examples=VALIDATION_IMAGES,
    )
    return {name: found.accuracy[name] for name in ("clean", "joint")}


def main() -> None:
    program.parse(FLAGS, sys.argv[1:])
    config, folder = shared_flags.train_config(FLAGS), FLAGS.output_dir
    train_with_averages(config, folder)
    record = Record(FLAGS.output)
    models = {"last": folder} | {
        name.removesuffix(".keras"): files.join(folder, name)
        for name in files.names_in(folder)
        if name.startswith("average-")
    }
    for name, model in models.items():
        measurement = functools.partial(validation_figures, model, config)
        record.measure(f"{config.defense}/{name}", measurement)


if __name__ == "__main__":
    main()
