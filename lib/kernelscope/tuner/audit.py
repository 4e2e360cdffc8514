"""Judging anybody's search for the largest size that fits."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from kernelscope.errors import UsageError, shorten
from kernelscope.files import PathLike, read_limited
from kernelscope.measure import machine
from kernelscope.quantities import parse_count, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.probe import Probe
from kernelscope.results.result import Result
from kernelscope.tuner.logs import MAX_LOG_BYTES, LoggedSearch, probe_of, read_log
from kernelscope.tuner.recorder import Recorder

MAX_PROBES = 100_000

ADVICE = {
    "repeated_probe": "Keep the smallest size that failed as well as the largest that fitted, and probe between them.",
    "implied_probe": "Probe only between the largest size that fitted and the smallest that failed.",
    "untested_pick": "Probe the smallest size too, and raise an error when it fails.",
}

Row = dict[str, Any]


def audit_search(
    probes: Iterable[tuple[int, bool] | Probe] | Recorder | Result | PathLike, *, pick: int | None = None
) -> Result:
    """Find repeated probes, probes whose answer was implied, and a pick that was not shown to fit.

    `probes` is a list of `(size, fitted)` in order, a trace, a `Recorder`, a result of `tune_chunks`, or a log as text
    or as a path. Only probes whose purpose is `fit` are judged.

    >>> [finding.kind for finding in audit_search([(256, False), (128, True), (256, False)], pick=128).findings]
    ['repeated_probe']
    """
    searches = _searches(probes)
    if pick is not None:
        if len(searches) > 1:
            raise UsageError(
                f"pick applies to a single search, but this log has {len(searches)}, which name their own picks."
            )
        searches[0].pick = parse_count(pick, "pick")
    return audit(searches, searches[0].name if len(searches) == 1 else f"{len(searches):,} searches")


def _searches(given: Any) -> list[LoggedSearch]:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.isfile(os.path.expanduser(given))):
        return read_log(read_limited(given, MAX_LOG_BYTES).decode("utf-8-sig", errors="replace"))
    if isinstance(given, str):
        return read_log(given)
    if isinstance(given, Recorder):
        return [LoggedSearch(given.__name__, list(given.trace))]
    if isinstance(given, Result) and given.investigation == "tune_chunks":
        return [LoggedSearch(given.subject, given.trace, given.chunk_size)]
    if not isinstance(given, Iterable):
        raise UsageError(
            f"audit_search takes a list of (size, fitted), a Recorder or a log, not {shorten(repr(given))}."
        )
    items = list(islice(given, MAX_PROBES + 1))
    if items and all(isinstance(item, str) for item in items):
        _limit(len(items))
        return read_log("\n".join(item.rstrip("\r\n") for item in items))
    return [LoggedSearch("the search", [_probe(item, index) for index, item in enumerate(items, 1)])]


def _probe(item: Any, index: int) -> Probe:
    if isinstance(item, Probe):
        return item
    if not isinstance(item, tuple | list) or len(item) != 2 or item[1] not in (True, False):
        raise UsageError(f"Probe {index} is {shorten(repr(item))}. Each is (size, fitted), such as (256, False).")
    return probe_of(parse_count(item[0], f"The size of probe {index}"), bool(item[1]))


def _limit(count: int) -> None:
    if count > MAX_PROBES:
        raise UsageError(f"There are more than the limit of {MAX_PROBES:,} probes or lines. Audit them in parts.")


def _judged(search: LoggedSearch) -> list[tuple[Probe, str, str]]:
    """Each probe with its bounds, its fault if it has one, and why."""
    low: int | None = None
    high: int | None = None
    seen: set[int] = set()
    judged, erratic = [], False
    for probe in search.probes:
        size, fault, why = probe.size, "", ""
        below, above = low is not None and size <= low, high is not None and size >= high
        erratic |= probe.full and (above if probe.fitted else below)
        if probe.purpose == "fit" and size in seen:
            fault, why = "repeated_probe", f"size {size:,} was probed again"
        elif probe.purpose == "fit" and (below or above) and not erratic:
            known = f"{low:,} had fitted" if below else f"{high:,} had failed"
            fault, why = "implied_probe", f"size {size:,} was probed after {known}"
        # An error in a partial call may be the fault of the rows left out.
        if probe.full or probe.outcome in ("over_budget", "out_of_memory"):
            seen.add(size)
            low, high = (max(size, low or size), high) if probe.fitted else (low, min(size, high or size))
        judged.append((replace(probe, low=low, high=high), fault, why))
    return judged


def _pick_fault(search: LoggedSearch) -> str:
    if search.pick is None or not search.whole:
        return ""
    own = [probe.fitted for probe in search.probes if probe.size == search.pick and probe.full]
    if own:
        return "" if own[-1] else f"size {search.pick:,} was picked although it had failed"
    if any(probe.fitted and probe.full and probe.size > search.pick for probe in search.probes):
        return ""
    return f"size {search.pick:,} was picked, but neither it nor a larger size was seen to fit"


def _doubts(search: LoggedSearch, last: Probe | None) -> list[Untested]:
    doubts = []
    if last is None:
        doubts.append(("the probes", "there were none."))
    elif last.low and last.high and last.low >= last.high:
        reason = f"size {last.low:,} fitted and {last.high:,} failed, so one size's answer does not imply another's."
        doubts.append(("implied probes", reason))
    if search.pick is None:
        doubts.append(("the pick", "none was given."))
    elif not search.whole:
        doubts.append(("the pick", "the start of the search is missing from the log."))
    if errors := sum(probe.outcome == "error" and probe.full for probe in search.probes):
        doubts.append(("the failures", f"{plural(errors, 'probe')} raised an error other than running out of memory."))
    return [Untested(f"{what} of {search.name}", reason) for what, reason in doubts]


def _finding(kind: str, name: str, cases: list[tuple[int | None, str]]) -> Finding:
    more = f", and {len(cases) - 1:,} more like it" if len(cases) > 1 else ""
    return Finding(
        kind=kind,
        severity="warning",
        key=f"{kind}:{name}",
        summary=f"In {name}, {cases[0][1]}{more}.",
        advice=ADVICE[kind],
        data={"sizes": [size for size, _ in cases]},
    )


def audit(searches: Sequence[LoggedSearch], subject: str) -> Result:
    """One result for several searches. Its own trace and pick are those of the last."""
    _limit(sum(max(1, len(search.probes)) for search in searches))
    faults: dict[tuple[str, str], list[tuple[int | None, str]]] = {}
    rows: list[Row] = []
    untested: list[Untested] = []
    for number, search in enumerate(searches, 1):
        judged = _judged(search)
        for step, (probe, fault, why) in enumerate(judged, 1):
            shown = {key: getattr(probe, key) for key in ("size", "outcome", "purpose", "low", "high", "seconds")}
            rows.append({"search": number, "name": search.name, "step": step, **shown, "waste": fault})
            if fault:
                faults.setdefault((fault, search.name), []).append((probe.size, why))
        if why := _pick_fault(search):
            faults.setdefault(("untested_pick", search.name), []).append((search.pick, why))
        untested += _doubts(search, judged[-1][0] if judged else None)
    judged_count, wasted = sum(row["purpose"] == "fit" for row in rows), sum(bool(row["waste"]) for row in rows)
    unproven = sum(len(cases) for (kind, _), cases in faults.items() if kind == "untested_pick")
    summary = (
        f"Of {plural(judged_count, 'probe')} for fit, {wasted or 'none'} {'were' if wasted > 1 else 'was'} wasted."
    )
    return Result(
        investigation="audit_search",
        subject=subject,
        summary=summary + (f" Nothing showed that {plural(unproven, 'pick')} would fit." if unproven else ""),
        decided=bool(judged_count or faults),
        machine=machine.facts(),
        findings=[_finding(kind, name, cases) for (kind, name), cases in faults.items()],
        untested=list(dict.fromkeys(untested)),
        details={
            "chunk_size": searches[-1].pick,
            "trace": [asdict(probe) for probe, _, _ in judged],
            "searches": [{"name": search.name, "chunk_size": search.pick} for search in searches],
        },
        rows=rows,
    )
