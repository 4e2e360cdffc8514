"""Putting off Ctrl-C through code that would lose it: Python's fork hooks, finalizers and event loops."""

import signal
import threading
from collections.abc import Callable

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class HeldInterrupt:
    """Inside, a signal that would raise KeyboardInterrupt calls `react`. It is raised at `release`, or on leaving."""

    def __init__(self, react: Callable[[], None] = lambda: None) -> None:
        self.arrived = False
        self._react = react
        self._held: list[signal.Signals] = []

    def __enter__(self) -> "HeldInterrupt":
        if threading.current_thread() is threading.main_thread():  # no other thread is ever interrupted
            for each in SIGNALS:
                if signal.getsignal(each) is signal.default_int_handler:
                    self._held.append(each)
                    signal.signal(each, self._note)
        return self

    def _note(self, *_: object) -> None:
        self.arrived = True
        self._react()

    def release(self) -> None:
        while self._held:
            signal.signal(self._held[-1], signal.default_int_handler)
            self._held.pop()
        if self.arrived:
            self.arrived = False
            raise KeyboardInterrupt from None

    def __exit__(self, *_: object) -> None:
        self.release()


def stop_holding() -> None:
    """For a fork, which never leaves the block that it was made in."""
    for each in SIGNALS:
        if isinstance(getattr(signal.getsignal(each), "__self__", None), HeldInterrupt):
            signal.signal(each, signal.default_int_handler)
