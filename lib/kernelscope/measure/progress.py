"""A progress bar for long work: text in a terminal, a widget in Jupyter, and nothing in a log."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Work that is over sooner shows no bar.
DELAY_SECONDS = 0.5

# Set for processes that nobody watches, such as a report's kernel.
QUIET_VARIABLE = "KERNELSCOPE_NO_PROGRESS"

Progress = Callable[[float], None]


def no_progress(share: float) -> None:
    """For work that nobody follows."""


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """Yields a function that takes the share of the work done so far."""
    from tqdm.auto import tqdm

    with tqdm(
        total=100,
        desc=title,
        leave=False,
        delay=DELAY_SECONDS,
        miniters=0,
        disable=True if os.environ.get(QUIET_VARIABLE) else None,
        bar_format="{l_bar}{bar}| {elapsed}",
    ) as bar:

        def show(share: float) -> None:
            bar.update(max(0, min(100, int(100 * share)) - bar.n))

        yield show
        bar.n = 100  # Jupyter leaves a bar that closes unfinished on the page, in red
