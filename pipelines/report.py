"""Compare results on one page, and as tables: crobust report FOLDER [FOLDER ...]

A folder may hold an evaluation, or hold evaluations up to two levels down, as a study does.
"""

from tf_crobust.errors import UserError

from . import program, shared_flags

FLAGS = shared_flags.Flags()
FLAGS.define_repeated("results_dir", "A folder to include, like a bare argument; may be repeated.")
FLAGS.define("output_dir", str, "runs/report", "Where to write the page, tables and figures.")


def run() -> None:
    """The program's entry point."""
    with program.reading_flags(__doc__, FLAGS, bare_flag="results_dir"):
        if not FLAGS.results_dir:
            raise UserError("Name the results to compare: crobust report FOLDER [FOLDER ...]")
    with program.running(FLAGS):
        from tf_crobust import report

        print(report.compare(FLAGS.results_dir, FLAGS.output_dir))
        program.print_report_path(FLAGS.output_dir)


if __name__ == "__main__":
    run()
