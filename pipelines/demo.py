"""Train two small models, attack them, prove a shipped one, and write a page of all three."""

import logging

from . import program, shared_flags

FLAGS = shared_flags.Flags()
FLAGS.define("output_dir", str, "runs/demo", "The folder to write to. The same command resumes it.")
FLAGS.define("epochs", int, 6, "Passes over the images; Natural takes at most two.", least=1)
FLAGS.define("train_examples", int, None, "Train on only this many images.", least=1)
FLAGS.define("num_examples", int, 20, "Test images to attack.", least=1)


def run() -> None:
    """The program's entry point."""
    with program.reading_flags(__doc__, FLAGS):
        sizes = FLAGS.epochs, FLAGS.train_examples, FLAGS.num_examples
    with program.running(FLAGS):
        from tf_crobust.store import files
        from tf_crobust.workflows import demo

        logging.getLogger("tf_crobust.training").setLevel(logging.WARNING)  # Bars, but no epochs.
        found = demo.run_demo(FLAGS.output_dir, *sizes)
        print(f"\n{demo.as_text(found)}")
        program.print_report_path(files.absolute(FLAGS.output_dir))


if __name__ == "__main__":
    run()
