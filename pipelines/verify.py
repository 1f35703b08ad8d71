"""Check an evaluation's witnesses, proofs and figures again. Exits with 0 only if all hold."""

from collections.abc import Callable

from tf_crobust.errors import UserError

from . import shared_flags
from .program import run_program

FLAGS = shared_flags.Flags()
FLAGS.text("results_dir", None, "The --output_dir of an evaluation.")
FLAGS.text("model", None, "The model, if it has moved, or is a SavedModel or a module:function.")
FLAGS.text("dataset", None, "Where the data set is, if it has moved.")


def prepare() -> Callable[[], None]:
    """Checks the flags, and returns the work."""
    FLAGS.require("results_dir")

    def work() -> None:
        from tf_crobust import evaluation

        checked = evaluation.verify(FLAGS.results_dir, FLAGS.model, dataset=FLAGS.dataset)
        if not checked:
            raise UserError("\n".join(["These results do not hold.", *checked.problems]))
        proofs = f" and {checked.proofs:,} proofs" if checked.proofs else ""
        print(
            f"All {checked.witnesses:,} witnesses{proofs} hold, "
            "and they give the figures in the results."
        )
        for sentence in checked.unchecked:
            print(f"Not checked: {sentence}")

    return work


def run() -> None:
    """The program's entry point."""
    run_program(__doc__, FLAGS, prepare)


if __name__ == "__main__":
    run()
