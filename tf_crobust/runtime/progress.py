"""Progress bars with the time left."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm

_TERMINAL_SECONDS, _LOG_SECONDS = 0.2, 30.0  # Smooth to the eye, and few lines in a log file.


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


def duration(seconds: float) -> str:
    """A time in the unit that suits it."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _is_watched() -> bool:
    """Whether our log shows INFO or, if it has no level, a terminal or a notebook is there."""
    log = logging.getLogger("tf_crobust")
    return log.isEnabledFor(logging.INFO) or (not log.level and _can_draw())


def _can_draw() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def announce(sentence: str) -> None:
    """Prints a sentence on stderr, if progress bars are shown."""
    if _is_watched():
        tqdm.write(sentence, file=sys.stderr)


def progress_bar(shown: bool = True, **options: Any) -> tqdm:
    """A bar on stderr, if anyone is watching. In a log file it writes twice a minute."""
    return (tqdm if _can_draw() else _LoggedBar)(
        disable=not (shown and _is_watched()),
        mininterval=_TERMINAL_SECONDS,
        delay=_TERMINAL_SECONDS,
        miniters=1,
        dynamic_ncols=True,
        smoothing=0.05,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}",
        **options,
    )
