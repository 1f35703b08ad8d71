"""What every verb does around its work: parse flags, keep the output clean, explain failures."""

import contextlib
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags
from tqdm import tqdm

from tf_crobust.errors import NoGainError, UserError
from tf_crobust.runtime import cluster

from . import flag_files

_NO_GAIN, _INTERRUPTED = 3, 130


@contextlib.contextmanager
def reading_flags(
    description: str, values: flags.FlagValues, bare_flag: str | None = None
) -> Iterator[None]:
    """Parses the command line, for a block that checks it without TensorFlow. An error exits 2.

    Args:
        bare_flag: the repeated flag that bare arguments go to.
    """
    # `bazel run` starts a program in its own folder, but paths are meant from the user's.
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows has no ε.
        sys.stdout.reconfigure(errors="replace")
    if {"-h", "--help", "--helpfull", "--helpshort"} & set(sys.argv[1:]):
        heading = "Flags (--flagfile=FILE reads them from a file, one a line):"
        listing = values.get_help(include_special_flags=False).split(":\n", 1)[1].rstrip()
        sys.stdout.write(f"{description}\n\n{heading}\n{listing}\n")
        sys.exit(0)
    os.environ["KERAS_BACKEND"] = "tensorflow"  # The user's shell may have chosen another.
    try:
        parse(values, sys.argv[1:], bare_flag)
        yield
    except (flags.Error, UserError) as error:
        _fail(str(error), 2)


@contextlib.contextmanager
def running(values: flags.FlagValues) -> Iterator[Any]:
    """Loads TensorFlow, and gives the strategy if the verb has that flag. An error exits 1."""
    try:
        # Each collection would walk all that the imports made, for seconds in all, and at exit too.
        gc.disable()
        if "strategy" in values and values.strategy in ("auto", "multi_worker"):
            cluster.take_own_gpu()
        _start_quietly()
        gc.freeze()
        gc.enable()
        from tf_crobust.runtime.hardware import explaining_lost_workers

        with explaining_lost_workers():
            yield _set_up_devices(values.flag_values_dict())
    except (UserError, OSError) as error:
        _fail(str(error), _NO_GAIN if isinstance(error, NoGainError) else 1)
    except KeyboardInterrupt as stop:
        print(" ".join(["Stopped.", *stop.args, "The same command resumes."]), file=sys.stderr)
        sys.exit(_INTERRUPTED)


def parse(values: flags.FlagValues, arguments: Sequence[str], bare_flag: str | None = None) -> None:
    """Reads the arguments, and any flag files among them, into `values`."""
    stray = values(["crobust", *flag_files.expand(arguments)])[1:]
    if stray and bare_flag:
        values[bare_flag].parse(stray)
    elif stray:
        raise UserError(f"Unexpected argument {stray[0]!r}: flags are written --name=value.")


def print_report_path(folder: str) -> None:
    """Tells the user where a folder's page is."""
    from tf_crobust import report
    from tf_crobust.store import files

    print(f"\nThe report is {files.join(folder, report.PAGE)}")


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _start_quietly() -> None:
    """Shows our log and not TensorFlow's, unless TF_CPP_MIN_LOG_LEVEL asks for that."""
    log = logging.getLogger("tf_crobust")
    log.handlers, log.propagate = [_AboveBars()], False
    log.setLevel(logging.INFO)
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        return
    # Some of TensorFlow's libraries write to stderr before they have read that variable.
    stderr = os.dup(2)
    with open(os.devnull, "wb") as sink:
        os.dup2(sink.fileno(), 2)
        try:
            importlib.import_module("tensorflow").config.list_physical_devices()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def _set_up_devices(given: dict[str, Any]) -> Any:
    from tf_crobust.runtime import hardware

    hardware.configure(given.get("xla", True), given.get("deterministic", False))
    log = logging.getLogger("tf_crobust")
    log.info("Running on %s", hardware.describe(given.get("tpu")))
    warning = hardware.unused_gpu_warning()
    if warning or hardware.describe() != "the CPU":
        hardware.refuse_mixed_cuda()
    if warning:
        log.warning(warning)
    return hardware.get_strategy(given["strategy"], given["tpu"]) if "strategy" in given else None


def _fail(message: str, code: int) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(code)
