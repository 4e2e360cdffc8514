"""Exported plans against the runtimes used plainly: `python benchmarks/export.py [--lossy] [NAME...]`.

Each plan is made and exported in one process, and raced in another. The peers are in float32, for the example's size.
`generate`, `encode` and `pipeline` do not export, so their plans are raced through `ks.apply`. The last two are raced
on other texts, and `encode` needs sentence-transformers.
"""

import io
import json
import runpy
import subprocess
import sys
import tempfile
import time
import warnings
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
from kernelscope.measure.race import between_controls, race
from kernelscope.measure.timing import Alternative, Effort
from kernelscope.plans.runtimes import import_runtime

RACE_SECONDS, ROUNDS = 60, 14

CASES = {
    "text": partial(real_models.minilm, 1, 24),
    "resnet": real_models.resnet,
    "sentences": real_models.sentences,
    "whisper": real_models.whisper,
    "dinov2": real_models.dinov2,
    "distilbert": real_models.distilbert,
    "vit": real_models.vit,
}
APPLIED = {"generate": real_models.generate, "encode": real_models.encode, "pipeline": real_models.pipeline}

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


def peers(call: Call) -> dict[str, Callable[..., Any]]:
    """Each takes a list of arrays."""
    flat, tensors, file = Flat(call).eval(), tuple(call.tensors()), io.BytesIO()
    names = [f"x{index}" for index in range(len(tensors))]
    torch.onnx.export(flat, tensors, file, dynamo=False, input_names=names)
    onnxruntime, core = import_runtime("onnxruntime"), import_runtime("openvino").Core()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next in the race
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    compiled = core.compile_model(core.read_model(file.getvalue()), "CPU", settings)
    program = torch.export.export(flat, tensors)
    package = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))
    return {
        "ONNX Runtime": lambda arrays: session.run(None, dict(zip(names, arrays, strict=True))),
        "OpenVINO": compiled,
        "AOTInductor": lambda arrays: package(*map(torch.from_numpy, arrays)),
    }


def generating_peers(call: Call) -> dict[str, Callable[[], Any]]:
    """None exports a cache, so each runs the model on the whole text for every token, and its head on one position."""
    model, prompt, length = call.fn.__closure__[0].cell_contents, call.args[0].shape[1], call().shape[1]

    def scores(ids: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return model(ids, attention_mask=torch.ones_like(ids), use_cache=False, logits_to_keep=position).logits

    def generate(run: Callable[..., Any]) -> numpy.ndarray:
        ids = numpy.pad(call.args[0].numpy(), ((0, 0), (0, length - prompt)))
        for position in range(prompt, length):
            ids[0, position] = run([ids, numpy.array([position - 1])])[0].argmax()
        return ids

    return {name: partial(generate, run) for name, run in peers(Call(scores, (call(), torch.tensor([0])), {})).items()}


def speeds(ways: dict[str, Callable[[], Any]]) -> str:
    """Each is timed after a call of its own, so that no other's threads are still spinning."""
    alternatives = [Alternative(name, run, setup=lambda run=run: (run(), ())[1]) for name, run in ways.items()]
    timed, were_free = between_controls(partial(race, alternatives, Effort(RACE_SECONDS, RACE_SECONDS / 4, ROUNDS)))
    ours, *others = ways
    gains = ", ".join(f"{way} {timed.ratio(way, ours, len(others))}" for way in others)
    return f"its speed over {gains}{'' if were_free else ' BUSY'}"


def plan(name: str, call: Call, folder: Path, lossy: bool) -> None:
    start = time.perf_counter()
    result = ks.speed_up(call.fn, call.args, call.kwargs, lossy=lossy)
    print(f"{result}\n== {name}: speed_up took {time.perf_counter() - start:.0f} s, for {result.details.get('change')}")
    result.save(folder.parent / "result.json")
    if name in CASES:
        ks.export(result, call.fn, folder)
        named = dict(zip(call.argument_names(), call.args, strict=True)) | call.kwargs
        numpy.savez(folder.parent / "example.npz", **named)


def race_applied(name: str, call: Call, folder: Path) -> None:
    others = generating_peers(call) if name == "generate" else {}
    if not others:
        call = Call(call.fn, (real_models.texts(len(call.args[0]), seed=1),), {})
    planned = ks.apply(ks.load(folder.parent / "result.json"), call.fn)
    print(f"== {name}: {speeds({'plan': partial(planned, *call.args), 'torch': call, **others})}")
    print(f"== {planned.plan_usage}")


def race_export(name: str, call: Call, folder: Path) -> None:
    starts = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", FIRST_ANSWER, folder], check=True)
        starts.append(time.perf_counter() - start)
    loaded = runpy.run_path(str(folder / "load.py"))["load"]()
    exported = Call(loaded, call.args, call.kwargs).map_tensors(torch.Tensor.numpy)
    ours, given = (torch.as_tensor(run() if name == "sentences" else run()[0]) for run in (exported, call))
    cosine, arrays = torch.cosine_similarity(ours, given, dim=-1).min(), [each.numpy() for each in call.tensors()]
    runtime = json.loads((folder / "export.json").read_text())["runtime"]
    print(f"== {name} on {runtime}: first answer after {sorted(starts)[1]:.2f} s, least cosine {cosine:.5f}")
    if call.kwargs:
        print(f"== the slowest first request at another length took {slowest_at_new_lengths(exported) * 1e3:.0f} ms")
    others = {way: partial(run, arrays) for way, run in peers(call).items()}
    print(f"== {name}: {speeds({'export': exported, 'torch': call, **others})}")


def slowest_at_new_lengths(exported: Call) -> float:
    seconds = []
    for length in range(3, 24):
        start = time.perf_counter()
        exported.fn(**{name: array[:, :length] for name, array in exported.kwargs.items()})
        seconds.append(time.perf_counter() - start)
    return max(seconds)


if __name__ == "__main__":
    lossy = ["--lossy"] if "--lossy" in sys.argv else []
    words = [word for word in sys.argv[1:] if word != "--lossy"]
    if words[:1] in (["plan"], ["race"]):
        stage, case, saved = words
        torch.manual_seed(0)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            made = (CASES | APPLIED)[case]()
            if stage == "plan":
                plan(case, made, Path(saved), bool(lossy))
            else:
                (race_export if case in CASES else race_applied)(case, made, Path(saved))
    else:
        for case in words or CASES | APPLIED:
            with tempfile.TemporaryDirectory() as scratch:
                for stage in ("plan", "race"):
                    subprocess.run([sys.executable, __file__, stage, case, Path(scratch, "export"), *lossy], check=True)
