"""Keep this machine's folders out of results, which people publish."""

import copy
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tf_crobust.store import files

Record = dict[str, Any]
_RELATIVE = re.compile(r"\.\.?(/|$)")  # No name of a model or a data set begins so.


def made_relative(record: Record, folder: files.PathLike) -> Record:
    """A record as its folder stores it, with each path leading from there."""

    def relative(path: str) -> str:
        if not os.path.isabs(path):
            return path
        target, start, home = Path(path), Path(os.path.abspath(folder)), Path.home()
        # A way that led down from the root, or into the home folder, would spell the path out.
        is_near = files.is_local(folder) and target.parts[:2] == start.parts[:2]
        if not is_near or target.is_relative_to(home) != start.is_relative_to(home):
            return f"./{target.name}"
        way = Path(os.path.relpath(target, start)).as_posix()
        return way if _RELATIVE.match(way) else f"./{way}"

    return _with_paths(record, relative)


def resolved(record: Record, folder: files.PathLike) -> Record:
    """A stored record, with each path that still leads somewhere made whole again."""

    def whole(path: str) -> str:
        target = os.path.abspath(os.path.join(folder, path))
        return target if _RELATIVE.match(path) and os.path.exists(target) else path

    return _with_paths(record, whole)


def without_folders(command: str) -> str:
    """A command line in which each absolute path is cut to its last name."""
    words = [re.fullmatch(r"(--\w+=)?(.*)", word, re.S) for word in shlex.split(command)]
    return shlex.join(f"{word[1] or ''}{last_name(word[2])}" for word in words if word)


def last_name(path: str) -> str:
    """Of an absolute path. Anything else stays as it is."""
    return Path(path).name if os.path.isabs(path) else path


def _with_paths(record: Record, change: Callable[[str], str]) -> Record:
    record = copy.deepcopy(record)
    settings = record["settings"]
    for entries, names in (
        (settings, ("model", "surrogate")),
        ((settings["data"] or {}).get("source") or {}, ("dataset", "data_dir", "manual_dir")),
        (record["training"] or {}, ("network", "init_from")),
    ):
        entries |= {name: change(entries[name]) for name in names if entries.get(name)}
    return record
