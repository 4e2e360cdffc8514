"""Exported plans against the runtimes used plainly: `python benchmarks/export.py [--lossy] [NAME...]`.

Each plan is made and exported in one process, and raced in another. The peers are in float32, for the example's size.
"""

import io
import json
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import real_models
import torch
from torch import nn
from torch.utils import _pytree as pytree

import kernelscope as ks
from kernelscope.call.call import Call
from kernelscope.measure.statistics import Ratio
from kernelscope.plans.runtimes import import_runtime

RACE_SECONDS = 20

CASES = {
    "text": partial(real_models.minilm, 1, 24),
    "resnet": real_models.resnet,
    "sentences": real_models.sentences,
    "whisper": real_models.whisper,
    "dinov2": real_models.dinov2,
}

FIRST_ANSWER = """
import runpy, sys, numpy
given = dict(numpy.load(sys.argv[1] + "/../example.npz"))
runpy.run_path(sys.argv[1] + "/load.py")["load"]()(**given)
"""


class Flat(nn.Module):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self.fn, self.structure = call.fn, pytree.tree_structure((call.args, call.kwargs))
        self.models = nn.ModuleList(cell.cell_contents for cell in getattr(call.fn, "__closure__", ()))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = pytree.tree_unflatten(list(tensors), self.structure)
        return tuple(pytree.tree_leaves(self.fn(*args, **kwargs)))


def peers(call: Call) -> dict[str, Callable[[], Any]]:
    flat, tensors, file = Flat(call).eval(), tuple(call.tensors()), io.BytesIO()
    arrays = {f"x{index}": tensor.numpy() for index, tensor in enumerate(tensors)}
    torch.onnx.export(flat, tensors, file, dynamo=False, input_names=list(arrays))
    onnxruntime, core = import_runtime("onnxruntime"), import_runtime("openvino").Core()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next in the race
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    compiled = core.compile_model(core.read_model(file.getvalue()), "CPU", settings)
    package = torch._inductor.aoti_compile_and_package(torch.export.export(flat, tensors))
    return {
        "ONNX Runtime": partial(session.run, None, arrays),
        "OpenVINO": partial(compiled, arrays),
        "AOTInductor": partial(torch._inductor.aoti_load_package(package), *tensors),
    }


def plan(call: Call, folder: Path, lossy: bool) -> None:
    start = time.perf_counter()
    result = ks.speed_up(call.fn, call.args, call.kwargs, lossy=lossy)
    middle = time.perf_counter()
    print(result)
    ks.export(result, call.fn, folder)
    print(f"== speed_up took {middle - start:.0f} s, and export {time.perf_counter() - middle:.0f} s")
    named = dict(zip(call.argument_names(), call.args, strict=True)) | call.kwargs
    numpy.savez(folder.parent / "example.npz", **named)


def race(name: str, call: Call, folder: Path) -> None:
    starts = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", FIRST_ANSWER, folder], check=True)
        starts.append(time.perf_counter() - start)
    exported = Call(runpy.run_path(str(folder / "load.py"))["load"](), call.args, call.kwargs)
    ours, given = (pytree.tree_leaves(run()[0] if name != "sentences" else run())[0] for run in (exported, call))
    cosine = torch.cosine_similarity(ours, given, dim=-1).min()
    ways = {"export": exported, "torch": call, **peers(call)}
    for run in [*ways.values()] * 2:
        run()
    timed = ks.compare(ways, max_seconds=RACE_SECONDS)
    gains = ", ".join(f"{way} {Ratio.of(row)}" for way, row in zip(list(ways)[1:], timed.rows[1:], strict=True))
    runtime = json.loads((folder / "export.json").read_text())["runtime"]
    print(f"== {name} on {runtime}: first answer after {sorted(starts)[1]:.2f} s, least cosine {cosine:.5f}")
    print(f"== its speed over {gains}{' BUSY' if 'busy' in timed.details else ''}")


if __name__ == "__main__":
    lossy = ["--lossy"] if "--lossy" in sys.argv else []
    words = [word for word in sys.argv[1:] if word != "--lossy"]
    if words[:1] in (["plan"], ["race"]):
        stage, case, saved = words
        torch.manual_seed(0)
        with torch.no_grad():
            made = CASES[case]()
            plan(made, Path(saved), bool(lossy)) if stage == "plan" else race(case, made, Path(saved))
    else:
        for case in words or CASES:
            with tempfile.TemporaryDirectory() as scratch:
                for stage in ("plan", "race"):
                    subprocess.run([sys.executable, __file__, stage, case, Path(scratch, "export"), *lossy], check=True)
