"""One step of a foreground and a background, in turn or together, and when each began and ended."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernelscope.measure.lane import Lane
from kernelscope.measure.state import autocast_dtypes, thread_count
from kernelscope.measure.threadpool import release_workers, wakes_workers

# No clock resolves less, and a ratio needs a positive time.
MIN_SECONDS = 1e-9

Span = tuple[float, float]


@dataclass(frozen=True)
class StepTimes:
    """Seconds from the start of the step."""

    foreground: Span
    background: Span
    together: bool

    def seconds(self, part: str) -> float:
        if part != "step":
            begin, end = getattr(self, part)
            return float(max(end - begin, MIN_SECONDS))
        if self.together:
            return max(self.foreground[1], self.background[1], MIN_SECONDS)
        return self.seconds("foreground") + self.seconds("background")

    @property
    def overlap(self) -> float:
        """The share of the shorter one during which the other was under way too."""
        both = min(self.foreground[1], self.background[1]) - max(self.foreground[0], self.background[0])
        return max(both, 0) / min(self.seconds("foreground"), self.seconds("background"))


class Stepper:
    """In turn, both run on the caller's thread and stream. Together, the background runs on a lane."""

    def __init__(
        self, foreground: Callable[[], object], background: Callable[[int], object], device: torch.device, lane: Lane
    ) -> None:
        self._foreground, self._background, self._device, self._lane = foreground, background, device, lane
        self._lane_used = False
        self._has_team: dict[int, bool] = {}

    def _mark(self) -> Any:
        if self._device.type == "cuda":
            return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()

    def _marked(self, call: Callable[[], object]) -> tuple[Any, Any]:
        begin = self._mark()
        call()
        return begin, self._mark()

    def _since(self, origin: Any, mark: Any) -> float:
        if self._device.type == "cuda":
            mark.synchronize()
            return float(origin.elapsed_time(mark)) / 1000
        return float(mark - origin)

    def step(self, cap: int, together: bool) -> StepTimes:
        background = partial(self._marked, partial(self._background, cap))
        origin = self._mark()
        if together:
            self._lane_used, running = True, self._lane.submit(background)
            try:
                front = self._marked(self._foreground)
            finally:
                wait([running])
            back = running.result()
        else:
            front = self._marked(self._foreground)
            # What the background sets for its own thread must not reach the next foreground.
            with thread_count(torch.get_num_threads()), torch.set_grad_enabled(torch.is_grad_enabled()):
                back = background()
        times = [self._since(origin, mark) for mark in (*front, *back)]
        return StepTimes((times[0], times[1]), (times[2], times[3]), together)

    def rest_lane(self) -> None:
        """End the lane's OpenMP workers. While two teams exist both stop spinning, and every parallel op is slower."""
        if self._lane_used:
            self._lane.submit(release_workers).result()
            self._lane_used = False

    def warm(self, cap: int, together: bool) -> None:
        """Leave caches and workers as a program that always ran this way would have them."""
        if not together:
            self.rest_lane()
        else:
            self._lane_used, background = True, partial(self._background, cap)
            if cap not in self._has_team:
                self._has_team[cap] = self._lane.submit(partial(wakes_workers, background)).result() is not False
            elif self._has_team[cap]:
                self._lane.submit(background).result()
        self._foreground()


@contextmanager
def stepper(
    foreground: Callable[[], object], background: Callable[[int], object], device: torch.device
) -> Iterator[Stepper]:
    """The background gets the caller's thread count, grad mode and autocast, which a new thread would not inherit."""
    threads, grad, inference = torch.get_num_threads(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    autocast, lane, modes = autocast_dtypes(), Lane(device), ExitStack()

    def use_threads() -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)

    def enter() -> None:
        use_threads()
        modes.enter_context(torch.inference_mode(inference))
        torch.set_grad_enabled(grad)
        for kind, dtype in autocast.items():
            modes.enter_context(torch.autocast(kind, dtype))

    try:
        lane.submit(enter).result()
        yield Stepper(foreground, background, device, lane)
    finally:
        lane.submit(modes.close)
        lane.submit(use_threads)  # a background that set the count has also set it for threads yet to start
        lane.close()
