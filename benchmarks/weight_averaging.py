"""Train as `crobust train` does, and keep moving averages of the weights beside the run.

It takes the flags of that verb, and saves `average-STEPS.keras` for each span of steps. The run
itself is unchanged. Checkpoints lack the averages, so a resumed run begins them again.
"""

import sys
from typing import Any

import tensorflow as tf

from pipelines import program, shared_flags, train
from tf_crobust.store import files, saving
from tf_crobust.training.plan import make_plan
from tf_crobust.training.run import run_plan

# The share of the run over which each average forgets.
SPANS = (0.03, 0.15)


def main() -> None:
    program.parse(train.FLAGS, sys.argv[1:])
    plan, folder = make_plan(shared_flags.train_config(train.FLAGS)), train.FLAGS.output_dir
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


if __name__ == "__main__":
    main()
