"""Train a classifier against noise, warps or both. The same command resumes a stopped run."""

from collections.abc import Callable

from . import shared_flags
from .program import run_program

FLAGS = shared_flags.Flags()
shared_flags.define_training(FLAGS)
FLAGS.number("beta", 6.0, "The weight of robustness against clean accuracy, in TRADES.")


def prepare() -> Callable[[], None]:
    """Checks the flags, and returns the work."""
    config = shared_flags.train_config(FLAGS)

    def work() -> None:
        from tf_crobust import training
        from tf_crobust.runtime import hardware

        strategy = hardware.get_strategy(FLAGS.strategy, FLAGS.tpu)
        training.train(config, FLAGS.output_dir, strategy, FLAGS.checkpoint_seconds)
        print(f"The model is in {FLAGS.output_dir}; `crobust evaluate --model` takes that folder.")

    return work


def run() -> None:
    """The program's entry point."""
    run_program(__doc__, FLAGS, prepare)


if __name__ == "__main__":
    run()
