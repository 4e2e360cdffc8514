"""Controls for the notebooks' built-in subjects."""

import ipywidgets

from kernelscope.examples.empty_tensors import decoder
from kernelscope.examples.empty_tensors.executor.step import ORDERS
from kernelscope.examples.grain_size.study import GrainStudy
from kernelscope.examples.memory_format import study
from kernelscope.examples.overlap.model import Recommender
from kernelscope.examples.overlap.study import usual_caps
from kernelscope.kernels.batched_matmul.grain import Shape
from kernelscope.measure import machine
from kernelscope.profile.scans.threads import thread_counts
from kernelscope.report.controls import OVERLAP_SECONDS, Explorer, count, slider, threads_control
from kernelscope.results.result import Result

MAX_SIDE = 16
FIRST_VIEWS = (".permute(2, 0, 1)", "[None]", "", "")


def grain(shape: Shape, threads: int) -> Explorer:
    def measure(m: int, k: int, n: int, grain: int, threads: int) -> Result:
        return GrainStudy((m, k, n), threads, quick=True).try_grain(grain)

    sides = {name: count(side, 1, max(MAX_SIDE, side), name.upper()) for name, side in zip("mkn", shape, strict=True)}
    grains = [2**power for power in range(16)]
    return Explorer(measure, **sides, grain=slider(grains, 64, "grain"), threads=threads_control(threads))


def views() -> Explorer:
    def measure(**steps: str) -> Result:
        return study.views_of_an_image([[step for step in steps.values() if step]])

    options = ["", *study.VIEWS]
    controls = {
        f"step_{number}": ipywidgets.Dropdown(options=options, value=value, description=f"step {number}")
        for number, value in enumerate(FIRST_VIEWS, 1)
    }
    return Explorer(measure, **controls)


def decoder_steps() -> Explorer:
    def measure(beams: int, past: int, new: int, index: str, order: str) -> Result:
        script = [("identity", 1), (index, new), ("identity", 1)]
        return decoder.decoder_steps(order, script, beams=beams, past=past)

    return Explorer(
        measure,
        beams=count(4, 0, 8, "beams"),
        past=count(8, 0, 64, "past tokens"),
        new=count(1, 0, 64, "new tokens"),
        index=ipywidgets.Dropdown(options=list(decoder.INDICES), description="index"),
        order=ipywidgets.Dropdown(options=list(ORDERS), description="order"),
    )


def prefetch(model: Recommender) -> Explorer:
    def measure(cap: int, hidden: int, threads: int | None = None) -> Result:
        return model.overlap([cap], OVERLAP_SECONDS, threads=threads, hidden=hidden)

    usual, cores = model.sizes.hidden, machine.usable_cores()
    widths = [usual // 4, usual // 2, usual, 2 * usual]
    controls = {
        "cap": ipywidgets.Dropdown(options=usual_caps(model.device), description="cap"),
        "hidden": slider(widths, usual, "MLP width"),
    }
    if model.device.type == "cpu":
        counts = sorted({1, max(1, cores - 1), *thread_counts(cores)})
        controls["threads"] = ipywidgets.Dropdown(options=counts, value=counts[-1], description="threads")
    return Explorer(measure, **controls)
