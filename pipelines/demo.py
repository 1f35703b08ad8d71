"""Train two small models, attack them and two shipped ones, prove one, and write a page of all."""

import logging
from collections.abc import Callable

from . import shared_flags
from .program import run_program

FLAGS = shared_flags.Flags()
FLAGS.text("output_dir", "runs/demo", "The folder to write to. The same command resumes there.")
FLAGS.integer("epochs", 6, "Passes over the images; Natural takes at most two.", least=1)
FLAGS.integer("train_examples", None, "Train on only this many images.", least=1)
FLAGS.integer("num_examples", 20, "Test images to attack.", least=1)


def prepare() -> Callable[[], None]:
    """Checks the flags, and returns the work."""

    def work() -> None:
        from tf_crobust import report
        from tf_crobust.store import files
        from tf_crobust.study import demo

        logging.getLogger("tf_crobust.training").setLevel(logging.WARNING)  # Bars, but no epochs.
        found = demo.run_demo(
            FLAGS.output_dir, FLAGS.epochs, FLAGS.train_examples, FLAGS.num_examples
        )
        print(f"\n{demo.as_text(found)}\n")
        print(f"The report is {files.join(files.absolute(FLAGS.output_dir), report.PAGE)}")

    return work


def run() -> None:
    """The program's entry point."""
    run_program(__doc__, FLAGS, prepare)


if __name__ == "__main__":
    run()
