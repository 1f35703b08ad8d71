"""Write a SavedModel of a finished run, or from the latest checkpoint of an unfinished one."""

from . import program, shared_flags

FLAGS = shared_flags.Flags()
FLAGS.define("run_dir", str, None, "The --output_dir of a training run.")
FLAGS.define("output_dir", str, None, "A new folder, which becomes the SavedModel.")
FLAGS.define("network", str, None, "The module:function of an unfinished run, if it has one.")


def run() -> None:
    """The program's entry point."""
    with program.reading_flags(__doc__, FLAGS):
        FLAGS.require("run_dir", "output_dir")
    with program.running(FLAGS):
        from tf_crobust import training

        step = training.export_run(FLAGS.run_dir, FLAGS.output_dir, FLAGS.network)
        print(f"Exported step {step} to {FLAGS.output_dir}")


if __name__ == "__main__":
    run()
