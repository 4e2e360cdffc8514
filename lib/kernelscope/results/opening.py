"""What was examined and on what, in the words with which every page, cell and terminal opens."""

from collections.abc import Iterable, Mapping
from typing import Any

from kernelscope.quantities import join_words, plural
from kernelscope.results import display

# What each investigation looks at.
TOPICS = {
    "atlas": "faults in each operator",
    "audit_search": "wasted probes",
    "check": "correctness",
    "check_batch": "other batches",
    "check_compile": "compiled code",
    "check_empty": "empty inputs",
    "check_layouts": "memory layouts",
    "check_precision": "half precision",
    "check_ranks": "several ranks",
    "check_repeat": "repeated runs",
    "check_resume": "resumed runs",
    "check_sequence": "sequences",
    "compare": "speed",
    "diff": "changes between two runs",
    "engine_checks": "the engine on a GPU",
    "fit": "a memory budget",
    "grain_map": "grain against size",
    "grain_rules": "rules for the grain",
    "investigate": "correctness and speed",
    "layout_costs": "what layouts cost",
    "measure_overlap": "overlap",
    "same": "agreement with a reference",
    "scan_sizes": "cliffs between sizes",
    "scan_threads": "threads",
    "speed_up": "faster ways to run it",
    "time_ops": "each op's layout",
    "trace_memory": "memory over time",
    "trace_model": "formats and copies",
    "try_changes": "changes to try",
    "try_layouts": "one choice of layouts",
    "try_sizes": "one choice of sizes",
    "tune": "the best setting",
    "tune_chunks": "chunk size",
}


def topic(investigation: str, own: str = "") -> str:
    """`own` is what its result says, as a check's does."""
    known = TOPICS.get(investigation) or own or display.get("other_topics").get(investigation)
    return known or investigation.replace("_", " ")


def on_what(machines: Iterable[Mapping[str, Any]]) -> str:
    """`torch 2.13.0 and AMD EPYC, 2 cores`, for each distinct build and machine."""
    described = []
    for facts in machines:
        if "torch" in facts:
            cores = f" ({plural(facts['cores'], 'core')})" if isinstance(facts.get("cores"), int) else ""
            hardware = join_words([f"{facts.get('cpu', 'a CPU')}{cores}", *filter(None, [facts.get("gpu")])])
            described.append(f"torch {facts['torch']} on {hardware}")
    return "; ".join(dict.fromkeys(described))
