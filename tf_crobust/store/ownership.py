"""The one way to write in an output folder. It replaces or removes only what we wrote there."""

import contextlib
import os
import re
import urllib.parse
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_crobust.errors import UserError
from tf_crobust.store import files, legacy

# Lists our files by one empty file each, so that several processes can add to it at once.
LEDGER = ".crobust"
_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}" + re.escape(files.DRAFT_SUFFIX))


class OwnedFolder:
    """A folder that may also hold other people's files. Names are paths within it.

    OwnedFolder("runs/all").write_json("config.json", record)
    """

    def __init__(self, root: files.PathLike) -> None:
        self.root = os.fspath(root) or "."

    def path(self, name: str) -> str:
        """The whole path of a name, which must lie within the folder."""
        if ".." in re.split(r"[/\\]", name):
            raise UserError(f"{name} lies outside {self.root}.")
        return files.join(self.root, name)

    def has(self, name: str) -> bool:
        """Whether the folder holds this name, whoever wrote it."""
        return files.exists(self.path(name))

    def owns(self, name: str) -> bool:
        """Whether we wrote this file, by the ledger or by a job's record that is not in it."""
        return self._is_listed(name) or any(
            re.fullmatch(names, name)
            and not self._is_listed(record)
            and legacy.is_our_record(self.path(record))
            for record, names in legacy.FILES_OF_RECORD.items()
        )

    def refuse_foreign(self, *names: str) -> None:
        """Stops a job early if a file that it would write is someone else's."""
        for name in names:
            path = self.path(name)
            if files.gfile.isdir(path) or (self._exists(name) and not self.owns(name)):
                raise UserError(
                    f"{self.root} already holds {name}, which tf_crobust did not write: "
                    "move it, or choose another --output_dir."
                )

    def claim(self, name: str) -> str:
        """Records a file as ours before it is written, and returns its path."""
        self.refuse_foreign(name)
        self.adopt(name)
        return self.path(name)

    def adopt(self, name: str) -> None:
        """Lists a file that the caller knows to be ours."""
        if not self._is_listed(name):
            with files.explaining_failure(self.path(name)):
                files.gfile.makedirs(self.path(LEDGER))
                with files.gfile.GFile(self._entry(name), "wb") as entry:
                    entry.write(b"")

    def write_bytes(self, name: str, content: bytes | str) -> None:
        """Claims the name, and writes a file."""
        files.write_bytes(self.claim(name), content)

    def write_json(self, name: str, value: Any) -> None:
        """Claims the name, and writes a record."""
        files.write_json(self.claim(name), value)

    def write_arrays(self, name: str, arrays: Mapping[str, Any]) -> None:
        """Claims the name, and writes an `.npz`."""
        files.write_arrays(self.claim(name), arrays)

    def write_csv(
        self, name: str, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]
    ) -> None:
        """Claims the name, and writes a table."""
        files.write_csv(self.claim(name), columns, rows)

    def remove(self, name: str) -> None:
        """Removes a file of ours, or those of ours in a subfolder, and folders left empty."""
        for each in [each for each in self._files_below(name) if self.owns(each)]:
            _remove_file(self.path(each))
            _remove_file(self._entry(each))
            self._prune(os.path.dirname(each))

    def sweep_drafts(self) -> None:
        """Removes what a killed writer left half done. Call it only while holding the lock."""
        ours = set(map(urllib.parse.unquote, files.names_in(self.path(LEDGER))))
        for folder in {os.path.dirname(name) for name in ours}:
            for entry in _entries(self.path(folder)):
                draft = _DRAFT.fullmatch(entry)
                if draft and f"{folder}/{draft[1]}".lstrip("/") in ours:
                    _remove_file(files.join(self.path(folder), entry))

    @contextlib.contextmanager
    def replacing_together(self, last: str) -> Iterator[str]:
        """A local folder for a library to fill. Its files then take their places here.

        The earlier files stay until all the new ones are copied, and come back if a move fails.

        Args:
            last: the file that marks the set as complete. It goes first and arrives last.
        """
        with files.scratch_folder() as local:
            yield local
            names = sorted(OwnedFolder(local)._files_below(""), key=lambda name: name == last)
            self.refuse_foreign(*names)
            scratch = self.path(f"{LEDGER}/.{uuid.uuid4().hex}")
            moves = [
                (self.path(name), files.join(scratch, "old", name))
                for name in reversed(names)
                if self._exists(name)
            ]
            # List the record last: only while it is unlisted does it mark the others as ours.
            for name in sorted(names, key=lambda name: name in legacy.FILES_OF_RECORD):
                self.claim(name)
            moves += [(files.join(scratch, "new", name), self.path(name)) for name in names]
            try:
                with files.explaining_failure(self.root):
                    for name in names:
                        copy = files.join(scratch, "new", name)
                        _make_parent(copy)
                        files.gfile.copy(os.path.join(local, name), copy)
                    _move_all(moves)
            finally:
                files.remove(files.join(scratch, "new"))
            files.remove(scratch)

    def _entry(self, name: str) -> str:
        return files.join(self.root, LEDGER, urllib.parse.quote(name, safe=""))

    def _is_listed(self, name: str) -> bool:
        return files.exists(self._entry(name))

    def _exists(self, name: str) -> bool:
        return self.has(name) or os.path.islink(self.path(name))

    def _files_below(self, name: str) -> Iterator[str]:
        if not files.gfile.isdir(self.path(name)):
            yield name
            return
        for entry in files.names_in(self.path(name)):
            yield from self._files_below(f"{name}/{entry}".lstrip("/"))

    def _prune(self, folder: str) -> None:
        while folder and files.is_local(self.root):
            try:
                os.rmdir(self.path(folder))
            except OSError:
                return
            folder = os.path.dirname(folder)


def claim_file(path: files.PathLike) -> str:
    """`OwnedFolder.claim`, for a file that is named by its whole path."""
    folder, name = os.path.split(os.fspath(path))
    return OwnedFolder(folder).claim(name)


def _entries(folder: str) -> list[str]:
    return files.gfile.listdir(folder) if files.gfile.isdir(folder) else []


def _remove_file(path: str) -> None:
    with contextlib.suppress(tf.errors.NotFoundError):
        files.gfile.remove(path)


def _make_parent(path: str) -> None:
    files.gfile.makedirs(path.rpartition("/")[0])


def _move_all(moves: Sequence[tuple[str, str]]) -> None:
    done = []
    try:
        for source, target in moves:
            _make_parent(target)
            files.gfile.rename(source, target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            files.gfile.rename(target, source)
        raise
