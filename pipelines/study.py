"""Train a grid of defences and β values, attack each, and draw the paper's table and figures.

The same command resumes a stopped study, and skips the rows that are done.
"""

import dataclasses
from collections.abc import Callable

from tf_crobust.config import StudyConfig

from . import shared_flags
from .program import run_program

_DEFAULT = StudyConfig()
FLAGS = shared_flags.Flags()
shared_flags.define_training(FLAGS)
del FLAGS.defense
FLAGS.listing("defenses", ",".join(_DEFAULT.defenses), "NAME at every β, or NAME:BETA at one.")
FLAGS.numbers("betas", "The values of β; 1,3,6 by default.")
FLAGS.integers("seeds", "Train each row with each of these; by default --seed alone.")
FLAGS.text("shard", _DEFAULT.shard, "I/N works on the I-th of every N rows, counting from 1.")
FLAGS.switch("dry_run", False, "List the rows with a measured estimate of their time.")
FLAGS.integer("num_examples", None, "Attack only the first so many test images.")
FLAGS.listing("attacks", None, "As for evaluate; by default paper,pgd_comp_rt_kl,joint.")
FLAGS.number("effort", _DEFAULT.effort, "Scales the work of every attack but pgd and rt.")
FLAGS.integer("attack_pgd_steps", _DEFAULT.attack_pgd_steps, "The steps of the pgd attacks.")
FLAGS.number("attack_pgd_step_size", None, "Their size; ε/30 by default.")
FLAGS.integer(
    "stability_examples", _DEFAULT.stability_examples, "Images for the figures; 0 draws none."
)


def prepare() -> Callable[[], None]:
    """Checks the flags, and returns the work."""
    grid = StudyConfig(**FLAGS.given_for(StudyConfig))
    settings = shared_flags.train_config(FLAGS)
    if FLAGS.seeds is None:
        grid = dataclasses.replace(grid, seeds=(FLAGS.seed,))

    def work() -> None:
        from tf_crobust import report, study
        from tf_crobust.runtime import hardware
        from tf_crobust.store import files

        strategy = hardware.get_strategy(FLAGS.strategy, FLAGS.tpu)
        if FLAGS.dry_run:
            print(study.estimate(settings, grid, FLAGS.output_dir, strategy))
        elif table := study.run_study(
            settings, grid, FLAGS.output_dir, strategy, FLAGS.checkpoint_seconds
        ):
            print(f"{table}\n\nThe report is {files.join(FLAGS.output_dir, report.PAGE)}")

    return work


def run() -> None:
    """The program's entry point."""
    run_program(__doc__, FLAGS, prepare)


if __name__ == "__main__":
    run()
