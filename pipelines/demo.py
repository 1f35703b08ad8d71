"""Train a natural and a TRADES All model on mnist_5k, attack both, and compare them on a page."""

from collections.abc import Callable

from . import shared_flags
from .program import run_program

FLAGS = shared_flags.Flags()
FLAGS.text("output_dir", "runs/demo", "The folder to write to. The same command resumes there.")
FLAGS.integer("epochs", 20, "Passes over the training images.", least=1)
FLAGS.integer("train_examples", None, "Train on only this many images.", least=1)
FLAGS.integer("num_examples", 100, "Test images to attack.", least=1)


def prepare() -> Callable[[], None]:
    def work() -> None:
        from tf_crobust import demo, files, report

        found = demo.run_demo(
            FLAGS.output_dir, FLAGS.epochs, FLAGS.train_examples, FLAGS.num_examples
        )
        print(f"\n{report.comparison_as_text(found)}\n")
        print(f"The report is {files.join(files.absolute(FLAGS.output_dir), report.PAGE)}")

    return work


def run() -> None:
    run_program(__doc__, FLAGS, prepare)


if __name__ == "__main__":
    run()
