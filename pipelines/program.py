"""What every verb does around its work: parse flags, keep the output clean, explain failures."""

import importlib
import io
import logging
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from absl import flags
from tqdm import tqdm

from tf_crobust.errors import UserError

_INTERRUPTED = 130


def run_program(
    description: str,
    values: flags.FlagValues,
    prepare: Callable[[], Callable[[], None]],
    bare_flag: str | None = None,
) -> None:
    """`prepare` checks the parsed flags and returns the work; TensorFlow is loaded in between.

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
        return
    try:
        parse(values, sys.argv[1:], bare_flag)
        work = prepare()
    except (flags.Error, UserError) as error:
        _fail(str(error), 2)
    try:
        _start_quietly()
        work()
    except (UserError, OSError) as error:
        _fail(str(error), 1)
    except KeyboardInterrupt as stop:
        print(" ".join(["Stopped.", *stop.args, "The same command resumes."]), file=sys.stderr)
        sys.exit(_INTERRUPTED)


def parse(values: flags.FlagValues, arguments: Sequence[str], bare_flag: str | None = None) -> None:
    stray = values(["crobust", *_expand_flag_files(arguments, ())])[1:]
    if stray and bare_flag:
        values[bare_flag].parse(stray)
    elif stray:
        raise UserError(f"Unexpected argument {stray[0]!r}: flags are written --name=value.")


def _expand_flag_files(arguments: Sequence[str], parents: tuple[Path, ...]) -> Iterator[str]:
    """absl's own reader keeps a byte-order mark, quotes and trailing comments in the values."""
    remaining = iter(arguments)
    for argument in remaining:
        name, _, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = Path(value or next(remaining, "")).expanduser().resolve()
        if path in parents:
            raise UserError(f"The flag file {path} includes itself.")
        yield from _expand_flag_files(_read_flag_file(path), (*parents, path))


def _read_flag_file(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the flag file {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"The flag file {path} is not UTF-8: save it again as UTF-8.") from error
    arguments = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith(("#", "//")):
            continue
        if not line.startswith("-"):
            raise UserError(f"Line {number} of {path} is not a flag such as --beta=6: {line!r}.")
        arguments += _split_line(line.removesuffix(" \\"))
    return arguments


def _split_line(line: str) -> list[str]:
    """One flag, whose value may hold spaces and backslashes, and may be quoted."""
    flag = line.split(" #")[0].split("\t#")[0].strip()
    name = flag.replace("=", " ").split()[0]
    value = flag.removeprefix(name).strip().removeprefix("=").strip()
    if " --" in value:
        return shlex.split(flag)
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    return [name if flag == name else f"{name}={value}"]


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
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            importlib.import_module("tensorflow").config.list_physical_devices()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def _fail(message: str, code: int) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(code)
