"""`atlas_of_models`: each architecture is built small, checked, and each fault confirmed, in one fork."""

import fnmatch
import importlib.metadata
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelscope.call.call import Call
from kernelscope.call.subject import Subject
from kernelscope.checks.registry import CHECKS
from kernelscope.checks.sequence.variants import Way
from kernelscope.engine import checking
from kernelscope.engine.examination import Examination, begin
from kernelscope.errors import KernelscopeError, describe_exception, unknown_name
from kernelscope.examples.model_atlas import configs, programs
from kernelscope.examples.op_atlas.entries import UNTESTED, AtlasEntry, Catalogue, untested_in
from kernelscope.examples.op_atlas.survey import survey
from kernelscope.files import PathLike
from kernelscope.measure import machine
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result
from kernelscope.versions import require_torch
from kernelscope.worker.processes import Processes
from kernelscope.worker.runner import Allowance, Runner
from kernelscope.worker.watching import Limits

INVESTIGATION, NOUN, CHOSEN = "model_atlas", "architecture", ("batch", "sequence")
WAYS = [str(way) for way in Way if way is not Way.PACKED]
QUICK_MODELS = ("gpt2", "mamba")

CHECK_SECONDS = 120
TOKENS = 12

# A config that is still larger has a size under a name that we do not know.
MAX_PARAMETERS = 20_000_000

Keywords = dict[str, Any]


def select(patterns: Sequence[str]) -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    names = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    for pattern in patterns:
        if not fnmatch.filter(names, pattern.lower()):
            raise unknown_name(NOUN, pattern, names)
    return [name for name in names if not patterns or any(fnmatch.fnmatch(name, each.lower()) for each in patterns)]


def _built(name: str) -> tuple[Call, Keywords, Keywords]:
    """The call, with the keywords of its config and of a larger one. It raises what the first attempt did."""
    from transformers import AutoConfig

    failures = []
    for small, larger in configs.attempts(AutoConfig.for_model(name)):
        program, names = programs.building(name, small), dict[str, Any]()
        try:
            with torch.device("meta"):
                exec(program, names)
            if (count := names["model"].num_parameters()) > MAX_PARAMETERS:
                raise MemoryError(f"it still has {count:,} parameters")
            exec(program, names)
            call = Call(names["model"], (torch.randint(4, configs.VOCABULARY, (2, TOKENS)),), {})
            call()
            return call, small, larger
        except Exception as error:
            failures.append(error)
    raise failures[0]


def _prepare(checks: Sequence[str]) -> None:
    import huggingface_hub.constants
    import transformers

    huggingface_hub.constants.HF_HUB_OFFLINE = True  # importing some models asks the hub for kernels
    transformers.logging.set_verbosity(logging.CRITICAL)
    call = _built("llama")[0]
    call.fn.generate(*call.args, max_new_tokens=2)  # type: ignore[attr-defined]


def _confirmed(name: str, finding: Finding, small: Keywords, larger: Keywords) -> Finding | str:
    """With its program, or why it does not count."""
    if finding.kind != "wrong":
        return "it has no program"
    if not programs.shows(script := programs.building(name, small) + programs.showing(finding)):
        return "its program does not show it"
    past_the_window = (configs.LONGER - 1) * configs.WINDOW
    others = (programs.building(name, larger) + programs.showing(finding, more) for more in (0, past_the_window))
    if not any(map(programs.shows, others)):
        return "a larger config does not show it"
    data = {key: value for key, value in finding.data.items() if key != "no_script"}
    return replace(finding, script=script, repro=None, summary=f"{name}: {finding.summary}", data=data)


def _cell(statuses: set[str], has_an_error: bool) -> str:
    return "error" if has_an_error else "ok" if "ok" in statuses and statuses <= {"ok", "skipped"} else UNTESTED


def _empty_row(name: str) -> dict[str, Any]:
    return {NOUN: name, **dict.fromkeys((*WAYS, *CHOSEN), UNTESTED), "packs": None}


def _checked(name: str) -> AtlasEntry:
    entry = AtlasEntry(_empty_row(name))
    try:
        call, small, larger = _built(name)
    except Exception as error:
        return replace(entry, untested=[Untested(name, f"no small config runs: {describe_exception(error)}")])
    with Processes() as processes:
        begun = begin(Subject.walked(call), name, Runner(Allowance(CHECK_SECONDS), processes), by_name=True)
        assert isinstance(begun, Examination)
        results = {check: checking.run(CHECKS[check], begun) for check in reversed(CHOSEN)}
    for check, result in results.items():
        for finding in (each for each in result.findings if each.severity != "note"):
            found = _confirmed(name, replace(finding, data={NOUN: name, "check": check} | finding.data), small, larger)
            if isinstance(found, str):
                entry.untested.append(untested_in(name, check, Untested("", f"{found}: {finding.summary}")))
            else:
                entry.findings.append(found)
        entry.untested.extend(untested_in(name, check, item) for item in result.untested)
        has_an_error = any(each.data["check"] == check and each.severity == "error" for each in entry.findings)
        entry.row[check] = "error" if has_an_error else "ok" if result.ok else UNTESTED
    for way in WAYS:
        statuses = {row["status"] for row in results["sequence"].rows if row["way"] == way}
        entry.row[way] = _cell(statuses, any(way in each.data.get("ways", ()) for each in entry.findings))
    entry.row["packs"] = results["sequence"].details.get("can_be_packed")
    return entry


def _timed(name: str) -> AtlasEntry:
    start, cpu_start = time.perf_counter(), time.process_time()
    entry = _checked(name)
    entry.row.update(seconds=time.perf_counter() - start, cpu_seconds=time.process_time() - cpu_start)
    return entry


def examine(name: str, checks: Sequence[str], processes: Processes) -> AtlasEntry:
    outcome = processes.run_apart(partial(_timed, name), Limits(timeout=2 * CHECK_SECONDS))
    return outcome.value or AtlasEntry(_empty_row(name), untested=[Untested(name, f"its check {outcome.message}.")])


MODELS = Catalogue(INVESTIGATION, "transformers' causal language models", NOUN, select, _prepare, examine)


def atlas_of_models(
    only: Sequence[str] | None = None, path: PathLike | None = None, max_seconds: float | None = None
) -> Result:
    """Check the sequences and batches of transformers' causal language models that match `only`, or of them all.

    Each is built from a small config, with random weights, and nothing is downloaded. A fault counts only if its
    `script` shows it, with a larger config too. `path` and `max_seconds` are as for `atlas`.
    """
    require_torch("The atlas")
    try:
        facts = machine.facts() | {"transformers": importlib.metadata.version("transformers")}
    except importlib.metadata.PackageNotFoundError:
        raise KernelscopeError("The atlas of models needs transformers: pip install transformers") from None
    return survey(MODELS, only, CHOSEN, path, max_seconds, facts)
