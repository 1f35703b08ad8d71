"""Check this machine's GPU against its CPU, on a training step, an attack and a proof."""

from tf_crobust.errors import UserError

from . import program, shared_flags

FLAGS = shared_flags.Flags()
FLAGS.define("xla", bool, True, "Compile with XLA, as the other commands do.")


def run() -> None:
    """The program's entry point."""
    with program.reading_flags(__doc__, FLAGS):
        pass
    with program.running(FLAGS):
        from tf_crobust.workflows.selftest import selftest

        agrees, table = selftest()
        print(table)
        if not agrees:
            raise UserError("This device does not compute as the CPU does: try --noxla.")


if __name__ == "__main__":
    run()
