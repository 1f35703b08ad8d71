"""Keep this machine's folders out of results, which people publish.

The whole paths go to the user's cache, so that `verify` still finds the files on this machine.
"""

import contextlib
import copy
import json
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tf_crobust.errors import UserError
from tf_crobust.store import files

Record = dict[str, Any]
_RELATIVE = re.compile(r"\.\.?(/|$)")  # No name of a model or a data set begins so.


def made_relative(record: Record, folder: files.PathLike) -> Record:
    """A record as its folder stores it, with each path leading from there."""
    return _with_paths(record, lambda path: _relative(path, folder))


def remember(record: Record, folder: files.PathLike) -> None:
    """Notes in the cache where each path leads. Without one, `verify` asks for those that moved."""

    def noted(path: str) -> str:
        if os.path.isabs(path):
            with contextlib.suppress(UserError):
                files.write_bytes(_memo(record, _relative(path, folder)), path)
        return path

    _with_paths(record, noted)


def resolved(record: Record, folder: files.PathLike) -> Record:
    """A stored record, with each path that still leads somewhere made whole again."""

    def whole(path: str) -> str:
        if not _RELATIVE.match(path):
            return path
        places, memo = [os.path.abspath(os.path.join(folder, path))], _memo(record, path)
        places += [memo.read_text(encoding="utf-8")] if os.path.isfile(memo) else []
        return next(filter(os.path.exists, places), path)

    return _with_paths(record, whole)


def without_folders(command: str) -> str:
    """A command line in which each absolute path is cut to its last name."""
    words = [re.fullmatch(r"(--\w+=)?(.*)", word, re.S) for word in shlex.split(command)]
    return shlex.join(f"{word[1] or ''}{_last_name(word[2])}" for word in words if word)


def _last_name(path: str) -> str:
    """Of an absolute path. Anything else stays as it is."""
    return Path(path).name if os.path.isabs(path) else path


def _relative(path: str, folder: files.PathLike) -> str:
    if not os.path.isabs(path):
        return path
    target, start, home = Path(path), Path(os.path.abspath(folder)), Path.home()
    # A way that led down from the root, or into the home folder, would spell the path out.
    is_near = files.is_local(folder) and target.parts[:2] == start.parts[:2]
    if not is_near or target.is_relative_to(home) != start.is_relative_to(home):
        return f"./{target.name}"
    way = Path(os.path.relpath(target, start)).as_posix()
    return way if _RELATIVE.match(way) else f"./{way}"


def _memo(record: Record, stored: str) -> Path:
    known = [record["fingerprints"][f"{name}_fingerprint"] for name in ("model", "examples")]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "tf_crobust" / "paths" / files.fingerprint(json.dumps([stored, *known]))


def _with_paths(record: Record, change: Callable[[str], str]) -> Record:
    record = record | {name: copy.deepcopy(record[name]) for name in ("settings", "training")}
    settings = record["settings"]
    for entries, names in (
        (settings, ("model", "surrogate")),
        ((settings["data"] or {}).get("source") or {}, ("dataset", "data_dir", "manual_dir")),
        (record["training"] or {}, ("network", "init_from")),
    ):
        entries |= {name: change(entries[name]) for name in names if entries.get(name)}
    return record
