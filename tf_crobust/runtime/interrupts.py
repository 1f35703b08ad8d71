"""Let a long job save its work before SIGTERM or Ctrl-C ends it."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def on_stop_signal(action: Callable[[], Any]) -> Iterator[None]:
    """Calls `action` on the first signal. A second one acts as it did before."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def handle(*_: Any) -> None:
        restore()
        action()

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
