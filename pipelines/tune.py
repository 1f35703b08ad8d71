"""Search for the β of best robust accuracy. The same command resumes a stopped search."""

from tf_crobust.config import TuneConfig

from . import program, shared_flags

FLAGS = shared_flags.Flags()
shared_flags.define_training(FLAGS)
del FLAGS.beta
FLAGS.add(TuneConfig)
FLAGS.define("worker_timeout", int, 120, "Silent seconds before a worker counts as dead.", least=1)


def run() -> None:
    """The program's entry point."""
    with program.reading_flags(__doc__, FLAGS):
        search = TuneConfig(**FLAGS.given_for(TuneConfig))
        config = shared_flags.train_config(FLAGS)
    with program.running(FLAGS) as strategy:
        from tf_crobust import report, tuning

        config = shared_flags.with_whole_threat(config, FLAGS)
        seconds = FLAGS.checkpoint_seconds, FLAGS.worker_timeout
        if winner := tuning.tune(config, search, FLAGS.output_dir, strategy, *seconds):
            print(f"On the validation split, under standard:\n{winner}\n")
            print(f"The winner, β = {winner.trial.beta:g}, on images that the search never saw:")
            print(f"{report.as_text(winner.results)}\n\nThe model is in {winner.model_dir}")


if __name__ == "__main__":
    run()
