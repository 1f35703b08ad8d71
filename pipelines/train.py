"""Train a classifier against noise, warps or both. The same command resumes a stopped run."""

from . import program, shared_flags

FLAGS = shared_flags.Flags()
shared_flags.define_training(FLAGS)
FLAGS.define("dry_run", bool, False, "Time a few steps, and say what the run needs.")
FLAGS.define(
    "compare_examples", int, 200, "Images to attack before and after --init_from.", least=0
)


def run() -> None:
    """The program's entry point."""
    with program.reading_flags(__doc__, FLAGS):
        config = shared_flags.train_config(FLAGS)
    with program.running(FLAGS) as strategy:
        from tf_crobust import training
        from tf_crobust.store import files, saving
        from tf_crobust.training import forecast

        config, folder = shared_flags.with_whole_threat(config, FLAGS), FLAGS.output_dir
        if FLAGS.dry_run:
            print(forecast.estimate(config, folder, strategy))
            return
        training.train(config, folder, strategy, FLAGS.checkpoint_seconds)
        if files.exists(folder, saving.KERAS_FILE):
            print(f"The model is in {folder}; `crobust evaluate --model` takes that folder.")
        if files.exists(drop_in := files.join(folder, saving.DROP_IN_FILE)):
            print(f"{drop_in} takes and returns what the original does.")
        if files.exists(drop_in := files.join(folder, saving.TORCH_DROP_IN_FILE)):
            print(f"{drop_in} is the new state dict of the original module.")
        if config.init_from and FLAGS.compare_examples:
            from tf_crobust.workflows.before_and_after import before_and_after

            print("\n" + before_and_after(config, folder, FLAGS.compare_examples, strategy))


if __name__ == "__main__":
    run()
