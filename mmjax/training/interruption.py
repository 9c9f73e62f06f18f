"""Defers SIGTERM and Ctrl-C until a long computation has been saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from mmjax.processes import from_all, several


@contextmanager
def holding_signals() -> Iterator[Callable[[], bool]]:
    """Defers stop signals, and yields a function that tells whether any process got one.

    The signal takes effect on leaving the context. A second Ctrl-C is not deferred.
    """
    received = agreed = 0

    def hold(number: int, frame: object) -> None:
        nonlocal received
        if received == number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    def stopping() -> bool:
        nonlocal agreed
        agreed = int(from_all(np.array([received])).max()) if several() else received
        return bool(agreed)

    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, hold)
        for number in (signal.SIGTERM, signal.SIGINT)
        if in_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield stopping
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if pending := agreed or received:
        signal.raise_signal(pending)
        # The program's own handler didn't exit, but the work is unfinished.
        raise SystemExit(128 + pending)
