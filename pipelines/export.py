"""Write a SavedModel from the latest checkpoint of a run, finished or not."""

from collections.abc import Callable

from . import shared_flags
from .program import run_program

FLAGS = shared_flags.Flags()
FLAGS.text("run_dir", None, "The --output_dir of a training run.")
FLAGS.text("output_dir", None, "A new folder, which becomes the SavedModel.")


def prepare() -> Callable[[], None]:
    """Checks the flags, and returns the work."""
    FLAGS.require("run_dir", "output_dir")

    def work() -> None:
        from tf_crobust import training

        step = training.export_run(FLAGS.run_dir, FLAGS.output_dir)
        print(f"Exported step {step} to {FLAGS.output_dir}")

    return work


def run() -> None:
    """The program's entry point."""
    run_program(__doc__, FLAGS, prepare)


if __name__ == "__main__":
    run()
