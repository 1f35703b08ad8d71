"""Compare results on one page, and as tables: crobust report FOLDER [FOLDER ...]

A folder may hold an evaluation, or hold evaluations up to two levels down, as a study does.
"""

from collections.abc import Callable

from tf_crobust.errors import UserError

from . import shared_flags
from .program import run_program

FLAGS = shared_flags.Flags()
FLAGS.texts("results_dir", "A folder to include, as a bare argument is; it may be repeated.")
FLAGS.text("output_dir", "runs/report", "Where to write the page, the tables and the figures.")


def prepare() -> Callable[[], None]:
    """Checks the flags, and returns the work."""
    if not FLAGS.results_dir:
        raise UserError("Name the results to compare: crobust report FOLDER [FOLDER ...]")

    def work() -> None:
        from tf_crobust import report
        from tf_crobust.store import files

        print(report.compare(FLAGS.results_dir, FLAGS.output_dir))
        print(f"\nThe report is {files.join(FLAGS.output_dir, report.PAGE)}")

    return work


def run() -> None:
    """The program's entry point."""
    run_program(__doc__, FLAGS, prepare, bare_flag="results_dir")


if __name__ == "__main__":
    run()
