"""Attack a model and report its robust accuracy. The same command resumes a stopped evaluation."""

import dataclasses
import shlex
import sys

from tf_crobust import config
from tf_crobust.config import CLASS_ORDERS, SAMPLES, SPLITS, AttackConfig, DataConfig, ModelConfig
from tf_crobust.errors import UserError

from . import program, shared_flags

FLAGS = shared_flags.Flags()
shared_flags.define_shared(FLAGS)
FLAGS.add(AttackConfig, ModelConfig)
FLAGS.define(
    "model",
    str,
    None,
    "A run, a SavedModel, a .keras, .h5 or .onnx file, a shipped model, "
    "hf://NAME, or module:function.",
)
FLAGS.define("output_dir", str, None, "Where to write the results, the witnesses and the page.")
FLAGS.define("split", str, "test", "validation is what training held out.", choices=SPLITS)
FLAGS.define("num_examples", int, None, "Take only so many examples.", least=1)
FLAGS.define(
    "sample", str, "auto", "auto is first, but spreads over data in class order.", choices=SAMPLES
)
FLAGS.define("indices", str, None, "A file with the indices of the examples to take, from 0.")
FLAGS.define("class_names", list[str], None, config.CLASS_NAMES_HELP)
FLAGS.define("class_order", str, None, config.CLASS_ORDER_HELP, choices=CLASS_ORDERS)
FLAGS.define("adversarial", str, None, "An .npz or .npy of another tool's images, to check.")
FLAGS.define("surrogate", str, None, "Another model, whose gradients the attacks also try.")


def _refuse_unused_flags(attacks: AttackConfig) -> None:
    if FLAGS["threats"].present and "standard" not in attacks.attacks and not attacks.certify:
        raise UserError("--threats steers only standard: add standard to --attacks, or drop it.")
    for name in ("cells", "attack_proved"):
        if FLAGS[name].present and not attacks.certify:
            raise UserError(f"--{name} steers only proofs: add --certify, or drop it.")


def run() -> None:
    """The program's entry point."""
    with program.reading_flags(__doc__, FLAGS):
        attacks = AttackConfig(**FLAGS.given_for(AttackConfig))
        model_config = ModelConfig(**FLAGS.given_for(ModelConfig))
        data, budgets = FLAGS.given_for(DataConfig), shared_flags.given_budgets(FLAGS)
        DataConfig(**{"dataset": "", **data})  # Only a check: the model's run may name the data.
        FLAGS.require("model")
        _refuse_unused_flags(attacks)
    with program.running(FLAGS) as strategy:
        from tf_crobust import evaluation, report
        from tf_crobust.attacks import Given

        given = [Given.from_file(FLAGS.adversarial)] if FLAGS.adversarial else []
        found = evaluation.evaluate_dataset(
            FLAGS.model,
            data,
            budgets,
            dataclasses.replace(attacks, attacks=(*attacks.attacks, *given)),
            model_config,
            split=FLAGS.split,
            num_examples=FLAGS.num_examples,
            class_names=FLAGS.class_names,
            class_order=FLAGS.class_order,
            sample=FLAGS.sample,
            indices=FLAGS.indices,
            command=shlex.join(["crobust", "evaluate", *sys.argv[1:]]),
            surrogate=FLAGS.surrogate,
            output_dir=FLAGS.output_dir,
            strategy=strategy,
        )
        print(report.as_text(found))
        if FLAGS.output_dir:
            program.print_report_path(FLAGS.output_dir)
        else:
            print("\nNothing was saved: --output_dir keeps the results, witnesses and report.")


if __name__ == "__main__":
    run()
