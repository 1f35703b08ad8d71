"""Train linear classifiers on the distribution of the paper's theorem, and attack them exactly."""

from collections.abc import Callable

from tf_crobust.config import TheoryConfig

from . import shared_flags
from .program import run_program

_DEFAULT = TheoryConfig()
FLAGS = shared_flags.Flags()
FLAGS.text("output_dir", "runs/theory", "Where to write the table and the figure.")
FLAGS.integer("dimension", _DEFAULT.dimension, "d, the number of features.")
FLAGS.number("p", _DEFAULT.p, "How often the strong feature agrees with the label.")
FLAGS.number("eta", None, "η, the mean of a weak feature; 3/√d by default. ε is 2η.")
FLAGS.integers("swaps", "The values of N, the places that RT reaches; by default up to 48.")
FLAGS.integer("train_examples", _DEFAULT.train_examples, "Examples to train on.")
FLAGS.integer("test_examples", _DEFAULT.test_examples, "Fresh examples to attack.")
FLAGS.integer("seed", 0, "Decides the examples.")


def prepare() -> Callable[[], None]:
    """Checks the flags, and returns the work."""
    config = TheoryConfig(**FLAGS.given_for(TheoryConfig))

    def work() -> None:
        from tf_crobust import theory

        print(theory.as_text(config, theory.run_theory(config, FLAGS.output_dir)))
        print(f"\nThe table and the figure are in {FLAGS.output_dir}")

    return work


def run() -> None:
    """The program's entry point."""
    run_program(__doc__, FLAGS, prepare)


if __name__ == "__main__":
    run()
