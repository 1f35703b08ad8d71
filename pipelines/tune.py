"""Search for the β of best robust accuracy. The same command resumes a stopped search."""

from collections.abc import Callable

from tf_crobust import config
from tf_crobust.threat import THREATS

from . import shared_flags
from .program import run_program

_DEFAULT = config.TuneConfig()
FLAGS = shared_flags.Flags()
shared_flags.define_training(FLAGS)
FLAGS.choice("tuner", _DEFAULT.tuner, config.TUNERS, "Which of keras-tuner's searches to run.")
FLAGS.integer("max_trials", _DEFAULT.max_trials, "The most trials; a grid has this many points.")
FLAGS.choice(
    "objective", _DEFAULT.objective, (*THREATS, "l2"), "The threat that trials are scored under."
)
FLAGS.number("min_beta", _DEFAULT.min_beta, "The low end of the search, on a log scale.")
FLAGS.number("max_beta", _DEFAULT.max_beta, "The high end.")
FLAGS.switch("tune_learning_rate", False, "Also search from a quarter to 4 times the rate.")
FLAGS.number("min_clean_accuracy", 0, "A trial below this fraction cannot win.")
FLAGS.integer("num_examples", _DEFAULT.num_examples, "Images that score a trial, and the winner.")
FLAGS.number("effort", _DEFAULT.effort, "Scales the work of the attack that scores them.")
FLAGS.integer("worker_timeout", 120, "Silent seconds before a worker is taken for dead.", least=1)


def prepare() -> Callable[[], None]:
    """Checks the flags, and returns the work."""
    search = config.TuneConfig(**FLAGS.given_for(config.TuneConfig))
    settings = shared_flags.train_config(FLAGS)

    def work() -> None:
        from tf_crobust import report, tuning
        from tf_crobust.runtime import hardware

        strategy = hardware.get_strategy(FLAGS.strategy, FLAGS.tpu)
        winner = tuning.tune(
            settings,
            search,
            FLAGS.output_dir,
            strategy,
            FLAGS.checkpoint_seconds,
            FLAGS.worker_timeout,
        )
        if winner:
            print(f"On the validation split, under standard:\n{winner}\n")
            print(f"The winner, β = {winner.trial.beta:g}, on images that the search never saw:")
            print(f"{report.as_text(winner.results)}\n\nThe model is in {winner.model_dir}")

    return work


def run() -> None:
    """The program's entry point."""
    run_program(__doc__, FLAGS, prepare)


if __name__ == "__main__":
    run()
