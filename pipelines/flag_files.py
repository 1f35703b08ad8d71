"""Read `--flagfile`. absl's own reader keeps a byte-order mark, quotes and comments in values."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tf_crobust.errors import UserError

_SHIPPED = Path(__file__).with_name("flags")
# A value may hold spaces, backslashes and apostrophes. Within quotes it may hold " #" and " --".
_FLAG = re.compile(
    r"""(?P<name>-[^\s=]+)
    (?: (?:\s*=\s*?|\s+) (?!\s*(?<=\s)(?:--|\#)) \s*
        (?: "(?P<double>[^"]*)" | '(?P<single>.*?)' | “(?P<curly>.*?)” | (?P<bare>.*?) )
      | (?P<empty>\s*=)
    )?
    (?: \s+\#.* | \s+(?=--) | $ )""",
    re.VERBOSE,
)


def expand(arguments: Sequence[str], parents: tuple[Path, ...] = ()) -> Iterator[str]:
    """The arguments, with each flag file replaced by the flags in it."""
    remaining = iter(arguments)
    for argument in remaining:
        name, _, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = _found(Path(value or next(remaining, "")).expanduser())
        if path in parents:
            raise UserError(f"The flag file {path} includes itself.")
        yield from expand(list(_read(path)), (*parents, path))


def _found(path: Path) -> Path:
    """The user's own file, or else the one of that name that comes with the package."""
    shipped = _SHIPPED / f"{path.name.removesuffix('.flags')}.flags"
    may_be_ours = path.parent in (Path(), Path("pipelines/flags")) and not path.is_file()
    return (shipped if may_be_ours and shipped.is_file() else path).resolve()


def _read(path: Path) -> Iterator[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the flag file {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"The flag file {path} is not UTF-8: save it again as UTF-8.") from error
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        rest = "" if line.startswith(("#", "//")) else line.removesuffix(" \\").rstrip()
        while rest:
            flag = _FLAG.match(rest)
            if flag is None:
                raise UserError(
                    f"Line {number} of {path} is not a flag such as --beta=6: {line!r}."
                )
            if (bare := flag["bare"] or "").startswith('"') and bare.count('"') % 2:
                raise UserError(f"Line {number} of {path} opens a quote and does not close it.")
            values = [v for v in flag.group("double", "single", "curly", "bare") if v is not None]
            yield "=".join([flag["name"], *([""] if flag["empty"] else values)])
            rest = rest[flag.end() :]
