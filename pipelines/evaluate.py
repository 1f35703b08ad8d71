"""Attack a model and report its robust accuracy. The same command resumes a stopped evaluation."""

import dataclasses
import shlex
import sys
from collections.abc import Callable

from tf_crobust import config
from tf_crobust.errors import UserError
from tf_crobust.threat import THREATS

from . import shared_flags
from .program import run_program

_ATTACKS = ("standard", "paper", "none", *config.ATTACK_THREATS)

FLAGS = shared_flags.Flags()
FLAGS.text(
    "model",
    None,
    "A run, a SavedModel, a .keras, .h5 or .onnx file, a shipped model, or module:function.",
)
FLAGS.text("output_dir", None, "Where to write the results, the witnesses and the page.")
shared_flags.define_data(FLAGS)
shared_flags.define_threat(FLAGS)
shared_flags.define_devices(FLAGS)
FLAGS.choice("split", "test", config.SPLITS, "validation is what training held out.")
FLAGS.integer("num_examples", None, "Take only so many examples.", least=1)
FLAGS.choice("sample", "first", config.SAMPLES, "Take the first ones, or draw them by --seed.")
FLAGS.text("indices", None, "A file with the places of the examples to take, counting from 0.")
FLAGS.listing("class_names", None, "The model's classes in order, or a file with one a line.")
FLAGS.choice("class_order", None, config.CLASS_ORDERS, "How the model sorts numbered folders.")
FLAGS.listing("attacks", "standard", f"{', '.join(_ATTACKS)}, or module:Class.")
FLAGS.text("adversarial", None, "An .npz or .npy of another tool's images, to check and count.")
FLAGS.listing("threats", ",".join(THREATS), "The threats for standard and for proofs.")
FLAGS.number("effort", 1.0, "Scales the work of every attack but pgd and rt.")
FLAGS.switch("certify", False, "Also prove examples robust, for a lower bound.")
FLAGS.integer(
    "cells", config.AttackConfig.cells, "The most cells that one example's proofs may cost."
)
FLAGS.switch("attack_proved", False, "Attack the proved examples too, as a check on the proofs.")
FLAGS.listing("curves", None, "epsilon, rotation or both: accuracy at smaller budgets.")
FLAGS.integer("pgd_steps", 40, "The steps of pgd.")
FLAGS.number("pgd_step_size", None, "Their size; ε/30 by default.")
FLAGS.choice("aaa_schedule", "auto", config.AAA_SCHEDULES, "Force one of aaa's two schedules.")
FLAGS.integer("eot_samples", 8, "Draws of a randomised model to average each gradient over.")
FLAGS.text("surrogate", None, "Another model, whose gradients the attacks also try.")
FLAGS.choice("precision", "auto", ("auto", "float32"), "auto lets standard search in bfloat16.")
FLAGS.integer("pixel_levels", None, "Count only breaks that survive rounding, as to a PNG's 256.")
FLAGS.integer("batch_size", 128, "Images per pass, over all replicas.")
FLAGS.integer("seed", 0, "Decides the attacks' random draws.")
shared_flags.define_input(FLAGS)
FLAGS.switch("channels_first", False, "The model takes (N, C, H, W).")
FLAGS.switch("background_class", False, "The model's first output is a class that the data lacks.")
FLAGS.text("signature", None, "Which signature of a SavedModel to call.")
FLAGS.text("output_key", None, "Which of several outputs holds the class scores.")


def prepare() -> Callable[[], None]:
    """Checks the flags, and returns the work."""
    attacks = config.AttackConfig(**FLAGS.given_for(config.AttackConfig))
    model_config = config.ModelConfig(**FLAGS.given_for(config.ModelConfig))
    data, budgets = FLAGS.given_for(config.DataConfig), shared_flags.given_budgets(FLAGS)
    config.DataConfig(**{"dataset": "", **data})
    FLAGS.require("model")
    if FLAGS["threats"].present and "standard" not in attacks.attacks and not attacks.certify:
        raise UserError("--threats steers only standard: add standard to --attacks, or drop it.")

    for name in ("cells", "attack_proved"):
        if FLAGS[name].present and not attacks.certify:
            raise UserError(f"--{name} steers only proofs: add --certify, or drop it.")

    def work() -> None:
        from tf_crobust import evaluation, report
        from tf_crobust.runtime import hardware
        from tf_crobust.store import files

        strategy = hardware.get_strategy(FLAGS.strategy, FLAGS.tpu)
        found = evaluation.evaluate_dataset(
            FLAGS.model,
            data,
            budgets,
            _with_given(attacks),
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
            print(f"\nThe report is {files.join(FLAGS.output_dir, report.PAGE)}")
        else:
            print("\nNothing was saved: --output_dir keeps the results, witnesses and report.")

    return work


def _with_given(attacks: config.AttackConfig) -> config.AttackConfig:
    from tf_crobust.attacks import Given

    given = [Given.from_file(FLAGS.adversarial)] if FLAGS.adversarial else []
    return dataclasses.replace(attacks, attacks=(*attacks.attacks, *given))


def run() -> None:
    """The program's entry point."""
    run_program(__doc__, FLAGS, prepare)


if __name__ == "__main__":
    run()
