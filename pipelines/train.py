"""Train a classifier against noise, warps or both. The same command resumes a stopped run."""

from . import program, shared_flags

FLAGS = shared_flags.Flags()
shared_flags.define_training(FLAGS)


def run() -> None:
    """The program's entry point."""
    with program.reading_flags(__doc__, FLAGS):
        config = shared_flags.train_config(FLAGS)
    with program.running(FLAGS) as strategy:
        from tf_crobust import training

        config = shared_flags.with_own_transforms(config, FLAGS)
        training.train(config, FLAGS.output_dir, strategy, FLAGS.checkpoint_seconds)
        print(f"The model is in {FLAGS.output_dir}; `crobust evaluate --model` takes that folder.")


if __name__ == "__main__":
    run()
