"""`export`: a plan frozen into a graph with its own weights, proved again, and written to a folder."""

import runpy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.call.call import Call, as_call, name_of, signature
from kernelscope.call.subject import Subject
from kernelscope.call.texts import given_texts
from kernelscope.engine.examination import Examination, allowance_of, examine_working_call
from kernelscope.errors import UsageError
from kernelscope.files import PathLike
from kernelscope.measure.statistics import NOISE_FLOOR
from kernelscope.optimize.apply import plan_details, saved_plan
from kernelscope.optimize.export_folder import LOADER, check_folder, loader_code, write_folder
from kernelscope.optimize.proved_plan import proved_shapes
from kernelscope.optimize.speed_up.batches import PADDING_NOTE
from kernelscope.optimize.speed_up.ranking import LOSSY_NOTE
from kernelscope.optimize.speed_up.runtimes import (
    AHEAD,
    chosen_runtimes,
    installed_version,
    step_on,
    varying_of_the_call,
    why_missing,
    why_no_graph,
)
from kernelscope.optimize.speed_up.speed_up import DEFAULT_MAX_SECONDS
from kernelscope.optimize.trials import USUAL_PATIENCE, Trial, Trials
from kernelscope.plans import graphs
from kernelscope.plans.loader import Tree
from kernelscope.plans.models import named_in
from kernelscope.plans.pieces import by_path
from kernelscope.plans.plan import IN_PIECES, Step, build
from kernelscope.plans.runtimes import ON_ONNX, RUNTIMES, first_places, package_of
from kernelscope.plans.tracing import flattened, is_graph_value
from kernelscope.profile.changed_call import Change, Changed, PaddedOutputs
from kernelscope.results import storage
from kernelscope.results.result import Result

# The loader does these around the graph.
AROUND = (*IN_PIECES, "with_threads")

# A trace records what these do. ONNX's runtimes choose layouts and fold norms for themselves. The other steps need
# a compiler, kernelscope or gradients, and are left out.
IN_ANY_GRAPH = ("with_keyword", "with_attribute")
IN_TORCHS_GRAPHS = (
    "with_weights",
    "folding_norms",
    "split_modules",
    "with_inputs",
    "in_bfloat16",
    "with_contiguous_outputs",
)

FILES = {"torch": "graph.pt", AHEAD: "graph.pt2"}


def tree_of(value: Any, shapes: Iterator[Any] | None = None) -> Tree:
    """Of the arguments, whose tensors have these `shapes`, or else of the outputs."""
    if isinstance(value, Tensor):
        return ["tensor", shapes and {"dtype": str(value.dtype).removeprefix("torch."), "shape": next(shapes)}]
    if hasattr(value, "_asdict") and not shapes:
        return ["namedtuple", tree_of(value._asdict())[1]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [tree_of(part, shapes) for part in value]]
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        kind = "dict" if shapes or type(value) is dict else "outputs"
        return [kind, {name: tree_of(part, shapes) for name, part in value.items()}]
    if not is_graph_value(value):
        raise UsageError(f"an export cannot take or return this {type(value).__name__}")
    return ["constant", value]


def _described_arguments(call: Call, shapes: Sequence[Any]) -> dict[str, Any]:
    known, names = signature(call.fn), call.argument_names()
    later = [
        each.name for each in (known.parameters.values() if known else ()) if each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    in_order = call.args, dict(sorted(call.kwargs.items()))
    given = dict(zip(names, call.args, strict=True)) | in_order[1]
    return {
        "parameters": list(dict.fromkeys([*names, *later])),
        "paths": [path for path, leaf in by_path(*in_order)[0].items() if isinstance(leaf, Tensor)],
        "inputs": [
            name for name, value in given.items() for leaf in pytree.tree_leaves(value) if torch.is_tensor(leaf)
        ],
        "first_places": first_places([leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, Tensor)]),
        "arguments": tree_of(given, iter(shapes))[1],
    }


def _frozen(subject: Subject, plan: Sequence[Step]) -> tuple[bytes, dict[str, Any]]:
    """The graph that was judged, which is that of the first piece, and what the loader must know of it."""
    place, found = [step.kind for step in plan].index("on_runtime"), list[Any]()
    with subject.fresh(exactly=True) as fresh, torch.no_grad():
        call = fresh.call
        inside = build(plan[:place], call.fn, named_in(subject.reached), (*call.args, *call.kwargs.values()))

        def trace_once(*args: Any, **kwargs: Any) -> Any:
            found[:] = found or [graphs.judged_trace(inside, *flattened(args, kwargs), plan[place].settings)]
            return inside(*args, **kwargs)

        output = build(plan[place + 1 :], trace_once, {}, ())(*call.args, **call.kwargs)
    leaves = [isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(output)]
    return found[0].graph(), {"assumptions": found[0].assumptions, "outputs": tree_of(output), "leaves": leaves}


def _candidates(trials: Trials, plan: Sequence[Step], details: Mapping[str, Any]) -> Iterator[Changed]:
    """A plan on a runtime stays on it. Any other is tried on each that is installed, the quickest to start first."""
    if not (varying := varying_of_the_call(trials)):
        raise UsageError("it must take CPU tensors of float32, integers or bools, with only plain options beside them")
    own = next((step.settings for step in plan if step.kind == "on_runtime"), {})
    others = [] if details["plan"]["budget_bytes"] else chosen_runtimes()  # their memory cannot be measured
    sorting = next((step.settings for step in plan if step.kind == "sorted_by_length"), None)
    padded = PaddedOutputs(sorting["mask"], tuple(sorting["outputs"])) if sorting and details.get("lossy") else None
    is_in_bfloat16 = any(step.kind == "in_bfloat16" for step in plan)
    others = [runtime for runtime in others if runtime != AHEAD]
    # Only a plan that torch.compile has gained on is compiled again.
    ahead = [AHEAD] if AHEAD in chosen_runtimes() and any(step.is_compiled for step in plan) else []
    for runtime in [own["runtime"]] if own else [*others, "torch", *ahead]:
        if installed_version(runtime):
            kinds = (*AROUND, *IN_ANY_GRAPH, *(() if runtime in ON_ONNX else IN_TORCHS_GRAPHS))
            how = {"precision": "bfloat16" if runtime == "openvino" and is_in_bfloat16 else "float32"}
            how |= {name: own[name] for name in ("precision", "kept") if name in own}
            steps = (*(step for step in plan if step.kind in kinds), step_on(runtime, trials, varying, **how))
            is_lossy = any(step.loses_precision for step in steps)
            yield Changed((Change(RUNTIMES[runtime], steps=steps, is_lossy=is_lossy, padded=padded),))
        elif own:
            raise UsageError(f"its plan needs {RUNTIMES[runtime]}, and {why_missing(runtime)}")


def _fastest(trials: Trials, plan: Sequence[Step], details: Mapping[str, Any]) -> Trial:
    if reason := why_no_graph(trials.subject):
        raise UsageError(reason)
    with trials.running():
        trials.measure(trials.given)
        for changed in _candidates(trials, plan, details):
            with trials.for_slow_starters() if changed.name not in map(RUNTIMES.get, ON_ONNX) else nullcontext():
                trials.advance([changed], "it can be frozen")
        if trials.leader:
            trials.proofs.proof(trials.leader.changed)
            trials.confirm(trials.leader, patience=USUAL_PATIENCE)
    if not trials.leader:
        reasons = [f"on {trial.name}, {trial.objection}" for trial in trials.tried.values() if trial.objection]
        raise UsageError("; ".join(reasons) or trials.runner.allowance.shortfall())
    return trials.leader


def _notes(name: str, trial: Trial, conditions: str, difference: float) -> list[str]:
    speed = f"On the example it was {trial.ratio.against('torch')}." if trial.ratio else "It was not timed."
    notes = [
        f"{name} on {trial.name}. {conditions}",
        f"{speed} Its outputs differed by {difference:.2g} of the largest.",
    ]
    (change,) = trial.changed.changes
    return [*notes, *[LOSSY_NOTE] * change.is_lossy, *[PADDING_NOTE] * bool(change.padded)]


def _write(result: Result, plan: Sequence[Step], folder: PathLike, examination: Examination) -> Result:
    trials, call = Trials(examination, margin=NOISE_FLOOR), examination.subject.call
    best = _fastest(trials, plan, plan_details(result))
    proof = trials.proofs.known_proof(best.changed)
    proved, settings = proof.signature(call), next(step.settings for step in proof.steps if step.kind == "on_runtime")
    probe = partial(_frozen, examination.subject, proof.steps)
    outcome = examination.runner.run(probe, runs=3, seconds=examination.runner.allowance.left, confirm=False)
    if not outcome.value:
        raise UsageError(outcome.message)
    (graph, of_the_graph), runtime = outcome.value, settings["runtime"]
    conditions, difference = proved.sentence(call), trials.proofs.differences.get(best.changed, 0)
    pieces = next((step for step in proof.steps if step.kind in IN_PIECES), None)
    notes, graph_name = _notes(examination.name, best, conditions, difference), FILES.get(runtime, "graph.onnx")
    needed = ["numpy", f"{package_of(runtime)}=={settings['version'].split()[0]}"]
    files = {
        graph_name: graph,
        LOADER: loader_code(notes, pieces).encode(),
        "requirements.txt": "".join(f"{line}\n" for line in needed).encode(),
        "search.json": storage.to_json(result).encode(),
    }
    gain = best.ratio.inverse() if best.ratio and best.ratio.low else None  # without an interval it is no evidence
    manifest = {
        **{name: settings.get(name) for name in ("runtime", "version", "precision", "fitted")},
        "threads": best.changed.threads,
        "graph": graph_name,
        **_described_arguments(call, proved_shapes(proved, call)),
        "sizes": proved.sizes,
        "conditions": conditions,
        **of_the_graph,
        "evidence": {"difference": difference, "were_cores_busy": trials.was_busy, "gain": gain and asdict(gain)},
    }
    return examination.result("export", "", decided=True, details={"folder": write_folder(folder, files, manifest)})


def export(
    result: Result,
    fn: Callable[..., Any],
    folder: PathLike,
    *,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    max_seconds: float | None = None,
) -> Callable[..., Any]:
    """Freeze the plan of a result, with a copy of the weights, into a folder that runs without kernelscope.

    The frozen call is proved again, without gradients, and the loaded callable is returned. It raises a ValueError for
    a call outside the proof. A result that was loaded from a file has no example, so give `args` or `kwargs` too.
    """
    plan = [Step.loaded(step) for step in saved_plan(result, fn)["steps"]]
    example = (
        getattr(plan_details(result)["plan"], "example", None) if args is None and not kwargs else (args or (), kwargs)
    )
    if not example:
        raise UsageError(
            "This result does not hold its example. Give one too: ks.export(result, fn, folder, args=(x,))."
        )
    call, allowance, name = as_call(fn, *example), allowance_of(max_seconds, DEFAULT_MAX_SECONDS), name_of(fn)
    if given_texts(call):
        raise UsageError(
            f"{name} takes texts, and an export takes tensors. Make a plan for its model, and export that."
        )
    check_folder(folder)
    try:
        with torch.no_grad():
            done = examine_working_call(
                call, name, allowance, partial(_write, result, plan, folder), investigation="export"
            )
        if "folder" not in done.details:
            raise UsageError(done.headline)
    except UsageError as error:
        raise UsageError(f"{name} was not exported: {str(error).rstrip('.')}.") from None
    return runpy.run_path(str(done.details["folder"] / LOADER))["load"]()  # type: ignore[no-any-return]
