"""Train linear classifiers on the distribution of the paper's theorem, and attack them exactly."""

from tf_crobust.config import TheoryConfig

from . import program, shared_flags

FLAGS = shared_flags.Flags()
FLAGS.add(TheoryConfig)
FLAGS.define("output_dir", str, "runs/theory", "Where to write the table and the figure.")


def run() -> None:
    """The program's entry point."""
    with program.reading_flags(__doc__, FLAGS):
        config = TheoryConfig(**FLAGS.given_for(TheoryConfig))
    with program.running(FLAGS):
        from tf_crobust import theory

        print(theory.as_text(config, theory.run_theory(config, FLAGS.output_dir)))
        print(f"\nThe table and the figure are in {FLAGS.output_dir}")


if __name__ == "__main__":
    run()
