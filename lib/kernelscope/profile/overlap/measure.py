"""What a background costs its foreground, and which cap gives the shortest step."""

import inspect
from collections.abc import Callable, Iterable
from time import perf_counter

import torch

from kernelscope.errors import UsageError
from kernelscope.measure.compare import not_timed
from kernelscope.measure.devices import CPU, DeviceWatch, UnsupportedDevice, has_unsupported_accelerator
from kernelscope.measure.lane import parse_device
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.state import preserved_state
from kernelscope.profile.overlap.rounds import Rounds, measure_rounds
from kernelscope.profile.overlap.steps import stepper
from kernelscope.profile.overlap.verdict import verdict
from kernelscope.quantities import parse_counts, parse_seconds
from kernelscope.results.result import Result

# The default allowance, and how far slow steps may stretch it to get their rounds.
DEFAULT_SECONDS = 10
STRETCH_SECONDS = 60

# Measuring a slowdown afresh gets what is left of the allowance, and at least this share.
CONFIRM_SHARE = 0.25

MAX_CAPS = 16


def measure_overlap(
    foreground: Callable[[], object],
    background: Callable[[int], object],
    caps: Iterable[int] | int | str,
    *,
    device: str | torch.device = "auto",
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Time `foreground()` and `background(cap)` together and in turn, on two threads or two CUDA streams.

    Both are called many times in your own process, and each must finish its work, or queue it on its current stream,
    before it returns. `details["cap"]` is the cap to use, or None if overlap does not pay or that is undecided.

    Its finding is `interference`. `details` also has a `timeline`, and an `outcome`: `cap`, `any_cap` or `pays` if it
    pays, and otherwise `in_turn`, `undecided` or `no_overlap`. The table has a row for each `cap` and `part`
    (`foreground`, `background` or `step`), with `baseline_seconds` and `overlap`, a share of the shorter one's time.

    >>> from time import sleep
    >>> result = measure_overlap(lambda: sleep(0.004), lambda cap: sleep(0.008 / cap), [1, 2], max_seconds=0.3)
    >>> result.table[["cap", "part"]].values.tolist()[:3]
    [[1, 'foreground'], [1, 'background'], [1, 'step']]
    """
    _check_call(foreground, "foreground", "foreground()")
    _check_call(background, "background", "background(cap)", 1)
    chosen = sorted(set(parse_counts(caps, "caps")))
    if len(chosen) > MAX_CAPS:
        raise UsageError(f"caps has {len(chosen)} values, over the limit of {MAX_CAPS}. Try powers of two first.")
    allowed = DEFAULT_SECONDS if max_seconds is None else parse_seconds(max_seconds, "max_seconds")
    stretch = STRETCH_SECONDS if max_seconds is None else 0
    name = name or f"{_name(background, 'background')} beside {_name(foreground)}"
    place = None if str(device).strip().lower() == "auto" else parse_device(device)

    with preserved_state(), progress_bar("measure_overlap") as progress:
        try:
            place = place or _device_in_use(foreground, background, chosen[0])
        except UnsupportedDevice as refusal:
            return not_timed("measure_overlap", name, refusal)
        with stepper(foreground, background, place) as steps:
            on_cpu, start = place.type == "cpu", perf_counter()
            first = (1 - CONFIRM_SHARE) * allowed, (1 - CONFIRM_SHARE) * stretch
            rounds = measure_rounds(steps, chosen, on_cpu, first, Rounds.settled, progress)
            again = None
            if (slowed := [cap for cap in rounds.overlapped() if rounds.slowed(cap)]) and rounds.cores_were_free:
                worst = max(slowed, key=lambda cap: rounds.ratio(cap, "foreground").ratio)
                left = max(allowed - (perf_counter() - start), CONFIRM_SHARE * allowed), CONFIRM_SHARE * stretch
                again = measure_rounds(
                    steps, [worst], on_cpu, left, lambda new: new.slowed(worst) is not None, progress
                )
    return verdict(rounds, again, name, place)


def _device_in_use(foreground: Callable[[], object], background: Callable[[int], object], cap: int) -> torch.device:
    """That of the first tensor that they make on a GPU. Either may be the first to touch one."""
    watch = DeviceWatch()
    if has_unsupported_accelerator() or torch.cuda.is_available():
        with stepper(foreground, background, CPU) as steps, watch:
            steps.step(cap, together=False)
    return watch.gpus[0] if watch.gpus else parse_device("cuda" if torch.cuda.is_initialized() else "cpu")


def _name(function: object, otherwise: str = "foreground") -> str:
    name = getattr(function, "__name__", "")
    return name if isinstance(name, str) and name.isidentifier() else otherwise


def _check_call(function: object, role: str, form: str, *arguments: int) -> None:
    if not callable(function):
        raise UsageError(f"The {role} is a {type(function).__name__}, not a function. It is called as {form}.")
    try:
        called = function.forward if isinstance(function, torch.nn.Module) else function
        signature = inspect.signature(called, follow_wrapped=False)
    except (TypeError, ValueError, RuntimeError):  # built-in and scripted functions have none
        return
    try:
        signature.bind(*arguments)
    except TypeError as error:
        raise UsageError(
            f"The {role} is called as {form}, which it cannot take: {error}. Wrap it in a lambda."
        ) from None
    if inspect.iscoroutinefunction(called) or inspect.isgeneratorfunction(called):
        raise UsageError(f"The {role} is a coroutine or generator, so {form} would run none of it. Wrap it to run it.")
