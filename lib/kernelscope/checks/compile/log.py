"""Graph breaks and recompilations, from torch's own records. For a probe's own process."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from kernelscope.cells import cite
from kernelscope.errors import shorten

OURS = "torch names only a change of gradients, which this check turns on and off itself"


@dataclass(frozen=True)
class LogRecord:
    """`seconds` is what compiling took: the whole function again, or the code after a break."""

    event: Literal["graph break", "recompilation"]
    source: str
    reason: str
    seconds: float
    call: int


def _first_line(text: str) -> str:
    return shorten(text.strip().splitlines()[0]) if text.strip() else "torch gives no reason"


def _break_reason(text: str) -> str:
    explanation = re.search(r"Explanation: (.*?\.)(?:\s|$)", text)
    if text.startswith("generic_jump"):
        return "The code branches on a tensor's value."
    return shorten(explanation[1]) if explanation else _first_line(text)


def _recompilation(metrics: Any, call: int) -> LogRecord:
    """torch lists a failed guard for each earlier version. Those for our own backward pass are passed over."""
    text = getattr(metrics, "recompile_reason", None) or ""
    guards = [re.sub(r"^\W*\d+/\d+: ", "", line) for line in text.splitlines() if re.match(r"\W*\d+/\d+: ", line)]
    guard = next((each for each in guards if not re.search("requires_grad|grad_mode", each)), OURS if guards else text)
    lines = re.findall(r'File "(.*)", line (\d+)', text)
    file, line = lines[-1] if lines else (metrics.co_filename, metrics.co_firstlineno)
    reason = _first_line(guard.partition("  #")[0])
    return LogRecord("recompilation", cite(file, int(line)), reason, metrics.entire_frame_compile_time_s or 0, call)


def _entries(breaks: list[Any], compiled: list[Any], call: int) -> Iterator[LogRecord]:
    for each in breaks:
        if each.graph_break and each.user_stack:
            resumes = tuple(f"_at_{frame.lineno}" for frame in each.user_stack)
            seconds = sum(m.entire_frame_compile_time_s or 0 for m in compiled if m.co_name.endswith(resumes))
            frame = each.user_stack[-1]
            yield LogRecord(
                "graph break", cite(frame.filename, frame.lineno), _break_reason(each.reason), seconds, call
            )
    for metrics in compiled:
        if metrics.cache_size:
            yield _recompilation(metrics, call)
        elif metrics.fail_reason and metrics.fail_user_frame_filename:  # torch gave up on the whole function
            source = cite(metrics.fail_user_frame_filename, metrics.fail_user_frame_lineno)
            reason = f"{_break_reason(metrics.fail_reason)} All of {metrics.co_name} runs eagerly."
            yield LogRecord("graph break", source, reason, metrics.entire_frame_compile_time_s or 0, call)


@contextmanager
def logging_into(log: list[LogRecord], call: int) -> Iterator[None]:
    records = sys.modules["torch._dynamo.utils"]
    records.clear_compilation_metrics()
    records.graph_break_reasons.clear()
    yield
    compiled = [metrics for metrics in records.get_compilation_metrics() if metrics.co_name]
    log += _entries(list(records.graph_break_reasons), compiled, call)


def graphs_compiled() -> int:
    return int(sys.modules["torch._dynamo.utils"].counters["stats"]["unique_graphs"])
