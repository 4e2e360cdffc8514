"""Everything of kernelscope's that needs a GPU, in one run that needs no Jupyter."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kernelscope.errors import KernelscopeError, describe_exception
from kernelscope.examples.overlap import cache_model, study
from kernelscope.examples.overlap.cache_model import MakeCache
from kernelscope.examples.overlap.model import UPSTREAM_CAP, Recommender, Sizes
from kernelscope.frontends.gpu import engine_checks as device_checks
from kernelscope.kernels.embedding_cache.cache import EmbeddingCache
from kernelscope.kernels.embedding_cache.stages import NO_STEP, WAYS, TorchStages, TritonStages
from kernelscope.measure import machine
from kernelscope.measure.devices import gpu
from kernelscope.measure.lane import parse_device
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.state import preserved_state
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result, combine

CAPS = (1, 2, UPSTREAM_CAP, None)

# Triton's interpreter takes milliseconds for each 32 indices.
INTERPRETED_SIZES = Sizes(rows=4096, sets=8, bags=8, bag_length=8, width=4, hidden=64)
INTERPRETED_SECONDS = 0.5

# It says what is wrong, or returns None.
Check = Callable[[], str | None]


class TritonCache(EmbeddingCache):
    """A cache that takes the GPU's path on any device."""

    def _make_stages(self, table: Tensor, sets: int, device: torch.device) -> TorchStages:
        return TritonStages(table, sets, device)


def _against_model(make: MakeCache, cap: int | None, seeds: range) -> str | None:
    differences = ((seed, cache_model.difference_from_model(make, seed, cap)) for seed in seeds)
    return next((f"with seed {seed}, {difference}" for seed, difference in differences if difference), None)


def _training(make: MakeCache, steps: int) -> str | None:
    error, _ = cache_model.training_error(make, UPSTREAM_CAP, steps)
    return None if error <= cache_model.WEIGHT_TOLERANCE else f"its weights are off by {error:.3g}"


def _large_search(device: torch.device, sets: int) -> str | None:
    """Enough indices for every block of every grid to go round its loop, with the torch ops as the oracle."""
    table = torch.zeros(4 * sets * WAYS, 1, dtype=torch.float32, device=device)
    kernel, plain = TritonStages(table, sets, device), TorchStages(table, sets, device)
    filling, wanted = torch.arange(0, len(table), 4, device=device), torch.arange(0, len(table), 3, device=device)
    for stages in (kernel, plain):
        stages.insert(filling, stages.find(filling, NO_STEP, 1), 1)
    for step, cap in enumerate(CAPS, 2):
        found = [stages.find(wanted, step, cap or kernel.full_width()) for stages in (kernel, plain)]
        if not (torch.equal(*found) and kernel.stamps.equal(plain.stamps) and kernel.locks.equal(plain.locks)):
            return f"at cap {cap}, its lines, stamps or locks are not those of the torch ops"
    return None


def _checks(device: torch.device, quick: bool) -> dict[str, Check]:
    on_gpu = device.type == "cuda"
    makers: dict[str, MakeCache] = {"": lambda table, sets: TritonCache(table.to(device), sets)}
    if on_gpu:
        makers[", table on the host"] = partial(TritonCache, device=device)
    seeds, steps = (1 if quick else 10), (40 if quick else 200)
    checks: dict[str, Check] = {
        "a large search against torch ops": partial(_large_search, device, 65_536 if on_gpu else 16)
    }
    for where, make in makers.items():
        for number, cap in enumerate(CAPS):
            own = range(number * seeds, (number + 1) * seeds)
            checks[f"the plain model, {f'cap {cap}' if cap else 'no cap'}{where}"] = partial(
                _against_model, make, cap, own
            )
        checks[f"{steps} training steps against nn.EmbeddingBag{where}"] = partial(_training, make, steps)
    return checks


def _outcome(check: Check) -> tuple[str, str]:
    try:
        difference = check()
    except Exception as error:  # such as a kernel that this GPU's compiler rejects, which belongs in the saved file
        return "raises", describe_exception(error)
    return ("wrong", difference) if difference else ("passed", "")


def _run_all(checks: Mapping[str, Check], investigation: str, subject: str, key: str, place: str) -> Result:
    rows: list[dict[str, str]] = []
    with progress_bar("checks") as progress:
        for name, check in checks.items():
            outcome, cause = _outcome(check)
            rows.append({"check": name, "outcome": outcome, "cause": cause})
            progress(len(rows) / len(checks))
    failed = [row for row in rows if row["outcome"] != "passed"]
    return Result(
        investigation=investigation,
        subject=f"{subject} on {place}",
        summary=f"{len(rows) - len(failed)} of {len(rows)} checks passed.",
        decided=True,
        machine=machine.facts(),
        findings=[
            Finding(
                kind=kind,
                severity="error",
                key=f"{kind}:{key}",
                summary=f"{subject} failed {own[0]['check']}: {own[0]['cause']}",
                advice="Do not rely on it on this device, and send the saved file to kernelscope's maintainers.",
                data={"checks": [row["check"] for row in own]},
            )
            for kind in ("wrong", "raises")
            if (own := [row for row in failed if row["outcome"] == kind])
        ],
        rows=rows,
    )


def _check_engine(device: torch.device) -> Result:
    checks = {name: partial(each, device) for name, each in device_checks.CHECKS.items()}
    return _run_all(checks, "engine_checks", "The engine", "engine", gpu().get_device_name(device))


def check_cache(device: torch.device, quick: bool) -> Result:
    TritonStages(torch.zeros(1, 1), 1, device)  # a missing Triton is a wrong call, not a failed check
    on_gpu = device.type == "cuda"
    place = torch.cuda.get_device_name(device) if on_gpu else "the CPU, in Triton's interpreter"
    result = _run_all(_checks(device, quick), "cache_checks", "EmbeddingCache", "kernels.EmbeddingCache", place)
    interpreted = Untested("a real GPU", "the kernel was interpreted, and no time here is a GPU's.")
    return replace(result, untested=[] if on_gpu else [interpreted])


def _measurements(device: torch.device, quick: bool) -> list[Result]:
    if device.type == "cuda":
        model, caps = Recommender(device), study.usual_caps(device)
        seconds = study.QUICK_SECONDS if quick else study.SECONDS
    else:
        model, caps, seconds = Recommender(device, INTERPRETED_SIZES, TritonCache), [1, 2], INTERPRETED_SECONDS
        model.place = "the CPU, in Triton's interpreter"
    return [model.overlap(caps, seconds), model.overlap(caps, seconds, search_only=True), model.hit_rates(quick)]


def run(quick: bool = False, device: str = "cuda") -> Result:
    """Check the cache on the device, then measure its overlap and hit rates. A cache that fails is not timed.

    On a GPU the engine and the tuner are checked too. With device="cpu" the cache runs in Triton's interpreter,
    which needs TRITON_INTERPRET=1.
    """
    place = parse_device(device)
    with preserved_state():
        parts = [checks := check_cache(place, quick)]
        reason = "the cache failed a check." if not checks.ok else None
        try:
            parts += [] if reason else _measurements(place, quick)
        except (KernelscopeError, RuntimeError) as error:  # such as a GPU too small for the model
            reason = describe_exception(error)
    if reason:
        parts[0] = replace(checks, untested=[*checks.untested, Untested("overlap and hit rates", reason)])
    summary = " ".join(part.summary for part in parts[:2])
    if place.type == "cuda":
        parts.append(engine := _check_engine(place))
        summary += f" For kernelscope itself, {engine.summary}"
    result = combine(parts, investigation="gpu_checks", subject=checks.subject, details={"quick": quick})
    return replace(result, summary=summary)
