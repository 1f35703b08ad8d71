"""Check an evaluation's witnesses, proofs and figures again. Exits with 0 only if all hold."""

from tf_crobust.errors import UserError

from . import program, shared_flags

FLAGS = shared_flags.Flags()
FLAGS.define("results_dir", str, None, "The --output_dir of an evaluation.")
FLAGS.define("model", str, None, "The model, if it has moved, or is a SavedModel or a function.")
FLAGS.define("dataset", str, None, "Where the data set is, if it has moved.")
FLAGS.define("transforms", tuple[str, ...], "", "The threat's own transforms, as module:Class.")


def run() -> None:
    """The program's entry point."""
    with program.reading_flags(__doc__, FLAGS):
        FLAGS.require("results_dir")
    with program.running(FLAGS):
        from tf_crobust import evaluation

        checked = evaluation.verify(
            FLAGS.results_dir, FLAGS.model, dataset=FLAGS.dataset, transforms=FLAGS.transforms
        )
        if not checked:
            raise UserError("\n".join(["These results do not hold.", *checked.problems]))
        proofs = f" and {checked.proofs:,} proofs" if checked.proofs else ""
        print(
            f"All {checked.witnesses:,} witnesses{proofs} hold, "
            "and they give the figures in the results."
        )
        for sentence in checked.unchecked:
            print(f"Not checked: {sentence}")


if __name__ == "__main__":
    run()
