"""From an error in a whole model to the op that makes it, by watching the finding's own repro run."""

import ast
import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernelscope.measure import child
from kernelscope.measure.cases import Call
from kernelscope.measure.isolation import isolate
from kernelscope.measure.strides import contiguous_strides
from kernelscope.probes.layouts.check import host
from kernelscope.probes.model.watching import REPRO_FILE, Model, Site, dense_tensors, map_tensors, twin
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

OF_VALUES, OF_ENDINGS = ("wrong", "imprecise"), ("raises", "crash", "hang")

# A share of the largest value. An op that two layouts move by less is only rounding differently.
MIN_DIFFERENCE = 1e-5
MAX_SUSPECTS = 4

Place = tuple[Site, bool]  # and whether it is in the backward pass


def _watch(call: Call, repro: str, handle: Callable[[Call, Site], Any]) -> None:
    """Run the faulty side of a repro on the call itself, with `handle` making each of the model's ops."""
    model, namespace = Model(call), dict[str, Any]()
    definitions = [n for n in ast.parse(repro).body if isinstance(n, ast.Import | ast.ImportFrom | ast.FunctionDef)]
    exec(compile(ast.Module(list(definitions), []), REPRO_FILE, "exec"), namespace)
    run = namespace["run"]
    varied = (True,) if run.__code__.co_varnames[0] == "varied" else ()

    def of_the_model(op: Call) -> Any:
        frame: Any = sys._getframe(2)
        while "/torch/" in frame.f_code.co_filename and frame.f_code is not torch.nn.Module._call_impl.__code__:
            frame = frame.f_back
        return op() if frame.f_code.co_filename == REPRO_FILE else handle(op, model.site(op))

    model.run(partial(run, *varied, call.fn, call.args, call.kwargs), of_the_model)


def _note_each_op(call: Call, repro: str, path: Path) -> None:
    """The file names the op under way, and so outlives a crash."""

    def note(site: Site | None, backward: bool, *_: object) -> None:
        path.write_text(json.dumps(site and [asdict(site), backward]))

    def handle(op: Call, site: Site) -> Any:
        note(site, False)
        output = op()
        note(None, False)
        # One op may make several nodes, and those of earlier ops have their hooks already.
        nodes: list[Any] = [tensor.grad_fn for tensor in dense_tensors(output)]
        while nodes:
            if (node := nodes.pop()) and node.next_functions and node.metadata.setdefault("site", site) is site:
                node.register_prehook(partial(note, site, True))
                node.register_hook(partial(note, None, True))
                nodes += [earlier for earlier, _ in node.next_functions if earlier and "site" not in earlier.metadata]
        return output

    _watch(call, repro, handle)


def _where_it_ends(call: Call, finding: Finding, patience: float) -> Place | None:
    with tempfile.TemporaryDirectory(prefix="kernelscope-") as folder:
        path = Path(folder, "op")
        outcome = isolate(partial(_note_each_op, call, finding.repro or "", path), timeout=patience)
        same_end = outcome.status == {"raises": "raised", "crash": "crashed", "hang": "timeout"}[finding.kind]
        noted = json.loads(path.read_text() or "null") if same_end and path.exists() else None
    return (Site(**noted[0]), noted[1]) if noted else None


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.complex128)


def _is_odd(tensors: Sequence[Tensor]) -> bool:
    return any(tensor.stride() != contiguous_strides(tensor.shape) for tensor in tensors)


def _replayed(op: Call, lay: Callable[[Tensor], Tensor], incoming: tuple[int, Tensor] | None) -> list[Tensor]:
    """What the op returns and writes, or the gradients that it makes of the gradient into one output."""
    op = map_tensors(op, lambda tensor: lay(tensor).requires_grad_(bool(incoming) and tensor.requires_grad))
    with torch.set_grad_enabled(bool(incoming)):
        outputs, inputs = dense_tensors(op()), dense_tensors((op.args, op.kwargs))
        if not incoming:
            return outputs + inputs
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        return dense_tensors(torch.autograd.grad(outputs[incoming[0]], leaves, lay(incoming[1]), allow_unused=True))


def _difference(op: Call, incoming: tuple[int, Tensor] | None) -> float:
    """How far the op's own layouts move it from contiguous ones, as a share of the largest value."""
    with suppress(RuntimeError), torch.random.fork_rng([]):  # an op that writes to a leaf cannot be differentiated
        pairs = zip(_replayed(op, twin, incoming), _replayed(op, _plain, incoming), strict=True)
        values = [(_widened(a), _widened(b)) for a, b in pairs if a.numel() and a.shape == b.shape]
        if any((a.isfinite() != b.isfinite()).any() for a, b in values):
            return 1.0
        errors = [
            (a - b).abs().nan_to_num(0, 0).max() / b.abs().nan_to_num(0, 0).max().clamp_min(1e-30) for a, b in values
        ]
        return float(max(errors, default=0))
    return 0.0


def _faulty_op(call: Call, repro: str, seconds: float) -> Place | None:
    """The ops that their layouts move most are suspects, and `check_layouts` on one alone convicts it."""
    deadline = time.perf_counter() + seconds
    suspects: list[tuple[float, Place, Call]] = []

    def consider(op: Call, place: Place, incoming: tuple[int, Tensor] | None) -> None:
        tensors = dense_tensors((op.args, op.kwargs, incoming))
        if _is_odd(tensors) and (difference := _difference(op, incoming)) > MIN_DIFFERENCE:
            suspects.append((difference, place, op))
            suspects[:] = sorted(suspects, key=lambda suspect: -suspect[0])[:MAX_SUSPECTS]

    def handle(op: Call, site: Site) -> Any:
        kept = map_tensors(op, lambda tensor: twin(tensor).requires_grad_(tensor.requires_grad))
        state, output = torch.get_rng_state(), op()
        # An op that leaves memory unwritten or draws numbers differs between any two runs.
        if state.equal(torch.get_rng_state()) and "empty" not in site.op and site.op not in ("backward", "grad"):
            consider(kept, (site, False), None)
            for index, tensor in enumerate(dense_tensors(output)):
                if tensor.grad_fn:
                    tensor.register_hook(lambda gradient, index=index: consider(kept, (site, True), (index, gradient)))
        return output

    _watch(call, repro, handle)
    for _, place, op in suspects:
        if (left := deadline - time.perf_counter()) > 0:
            child.heartbeat(left)
            alone = host(map_tensors(op, twin), place[0].op, False, left)
            if isinstance(alone, Result) and any(finding.kind in OF_VALUES for finding in alone.findings):
                return place
    return None


def narrowed(result: Result, call: Call, max_seconds: float, patience: float) -> Result:
    """The result of `check_layouts` or `check_empty` on a model, with the op named in each finding that has one."""
    of_layouts = result.investigation == "check_layouts"
    kinds = OF_ENDINGS + OF_VALUES * of_layouts
    chosen = [finding for finding in result.findings if finding.kind in kinds and "def run(" in (finding.repro or "")]
    findings, untested = list(result.findings), list(result.untested)
    for finding in chosen:
        seconds = max_seconds / len(chosen)
        if finding.kind in OF_ENDINGS:
            place = _where_it_ends(call, finding, patience)
        else:
            place = isolate(partial(_faulty_op, call, finding.repro or "", seconds), timeout=seconds + patience).value
        if place:
            site, backward = place
            sentence = f" The op at fault is {site}{', in its backward pass' * backward}."
            summary = finding.summary.rstrip(".") + "." + sentence
            findings[findings.index(finding)] = replace(finding, summary=summary, data=finding.data | asdict(site))
        else:
            reason = "no single torch op was shown to cause it. It may lie in code that reads memory or strides itself."
            untested.append(Untested(f"which op is behind the {finding.kind} finding", reason))
    return replace(result, findings=findings, untested=untested)
