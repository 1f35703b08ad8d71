"""Train a grid of defences and β values, attack each, and draw the paper's table and figures.

The same command resumes a stopped study, and skips the rows that are done.
"""

from tf_crobust.config import StudyConfig

from . import program, shared_flags

FLAGS = shared_flags.Flags()
shared_flags.define_training(FLAGS)
del FLAGS.defense, FLAGS.beta
FLAGS.add(StudyConfig)
FLAGS.define("dry_run", bool, False, "List the rows with a measured estimate of their time.")


def run() -> None:
    """The program's entry point."""
    with program.reading_flags(__doc__, FLAGS):
        grid = StudyConfig(**{"seeds": (FLAGS.seed,), **FLAGS.given_for(StudyConfig)})
        config = shared_flags.train_config(FLAGS)
    with program.running(FLAGS) as strategy:
        from tf_crobust import study

        config = shared_flags.with_whole_threat(config, FLAGS)
        folder = FLAGS.output_dir
        if FLAGS.dry_run:
            print(study.estimate(config, grid, folder, strategy))
        elif table := study.run_study(config, grid, folder, strategy, FLAGS.checkpoint_seconds):
            print(table)
            program.print_report_path(folder)


if __name__ == "__main__":
    run()
