"""Progress bars with the time left."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm

_TERMINAL_SECONDS, _LOG_SECONDS = 0.2, 30.0


class _LoggedBar(tqdm):
    """A whole line now and then, as a log file cannot be drawn over."""

    def __init__(self, **options: Any) -> None:
        self._written_at = time.monotonic()
        super().__init__(**{**options, "leave": False})

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and time.monotonic() - self._written_at >= _LOG_SECONDS:
            self._written_at = time.monotonic()
            print(self, file=sys.stderr, flush=True)

    def clear(self, nolock: bool = False) -> None:
        pass


def progress_bar(shown: bool = True, **options: Any) -> tqdm:
    """A bar on stderr when our log shows INFO. In a log file it writes twice a minute."""
    return (tqdm if sys.stderr.isatty() else _LoggedBar)(
        disable=not (shown and logging.getLogger("tf_crobust").isEnabledFor(logging.INFO)),
        mininterval=_TERMINAL_SECONDS,
        delay=_TERMINAL_SECONDS,
        miniters=1,
        dynamic_ncols=True,
        smoothing=0.05,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}",
        **options,
    )
