"""Tell a dead worker from a busy one, by a file in the search's folder that it keeps changing."""

import contextlib
import threading
import time
import urllib.parse
import uuid
from collections.abc import Iterator

from tf_crobust.store import files
from tf_crobust.store.ownership import OwnedFolder

FOLDER = "workers"


def _name(tuner_id: str) -> str:
    return f"{FOLDER}/{urllib.parse.quote(tuner_id, safe='')}.beat"


@contextlib.contextmanager
def beating(search_dir: files.PathLike, tuner_id: str, timeout: float) -> Iterator[None]:
    """Shows the chief that this worker is alive, for as long as the block lasts."""
    done = threading.Event()

    def beat() -> None:
        while True:
            OwnedFolder(search_dir).write_bytes(_name(tuner_id), uuid.uuid4().hex)
            if done.wait(timeout / 10):
                return

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Watch:
    """Finds workers that have gone silent. It uses this host's clock, as others may differ."""

    def __init__(self, search_dir: files.PathLike, timeout: float) -> None:
        self._search_dir, self._timeout = search_dir, timeout
        self._last: dict[str, tuple[bytes, float]] = {}

    def is_silent(self, tuner_id: str) -> bool:
        """Whether the worker's file has stayed the same for longer than the timeout."""
        path = files.join(self._search_dir, _name(tuner_id))
        beat = files.read_bytes(path) if files.gfile.exists(path) else b""
        if tuner_id not in self._last or self._last[tuner_id][0] != beat:
            self._last[tuner_id] = beat, time.monotonic()
        return time.monotonic() - self._last[tuner_id][1] > self._timeout
