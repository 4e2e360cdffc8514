"""Workers that run at the same time and wait for each other, as the ranks of a process group do."""

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import psutil

from kernelscope.call.sites import is_worth_citing
from kernelscope.call.walk import is_installed
from kernelscope.cells import cite
from kernelscope.worker import silence
from kernelscope.worker.processes import Isolated
from kernelscope.worker.runner import Allowance, OutOfTime
from kernelscope.worker.watching import START_SECONDS, Limits, Outcome
from kernelscope.worker.worker import Worker

T = TypeVar("T")

POLL_SECONDS = 0.1

# Members that are all blocked for this long, with less than this share of a core between them, wait for each other.
# gloo's own threads take about a tenth of that share while they wait.
DEADLOCK_SECONDS = 2
IDLE_SHARE = 0.05

# When one member ends, the others fail on its closed sockets. Its own outcome may arrive this much after theirs.
GRACE_SECONDS = 1


@dataclass(frozen=True)
class Ending(Generic[T]):
    """Of one member. One that had to be stopped has no `outcome`, and `line` is where it was."""

    outcome: Outcome[T] | None
    line: str = ""
    is_blocked: bool = False


def line_of(stacks: list[list[str]]) -> str:
    """The innermost of the user's own lines, or failing that of a library's."""
    frames = [found.groups() for stack in stacks for each in stack if (found := re.search(r'"(.*)", line (\d+)', each))]
    frames = sorted((each for each in frames if is_worth_citing(each[0])), key=lambda each: is_installed(each[0]))
    return cite(frames[0][0], int(frames[0][1])) if frames else ""


def _cpu_seconds(pids: Sequence[int]) -> float:
    with suppress(psutil.Error):
        members = [psutil.Process(pid) for pid in pids]
        return float(sum(sum(each.cpu_times()) for member in members for each in (member, *member.children(True))))
    return 0


def _is_preparing(worker: Worker) -> bool:
    return bool((process := worker.process) and silence.activity(process.pid, process.folder) == "preparing")


def _follow(runs: dict[Future[Any], Worker], allowance: Allowance, patience: float) -> None:
    """Until all have answered, one has failed, or those that are left will never answer."""
    deadline, idle_since, used = time.perf_counter() + patience, time.perf_counter(), 0.0
    while left := wait(runs, POLL_SECONDS).not_done:
        now, pids = time.perf_counter(), [process.pid for each in left if (process := runs[each].process)]
        if any(each.result().status != "done" for each in runs.keys() - left):
            wait(left, GRACE_SECONDS)
            return
        if allowance.left <= 0:
            raise OutOfTime
        if now > deadline:
            if not any(_is_preparing(runs[each]) for each in left):
                return
            deadline = now + patience
        if now > idle_since + DEADLOCK_SECONDS:
            before, used = used, _cpu_seconds(pids)
            if 0 <= used - before < IDLE_SHARE * (now - idle_since) and all(map(silence.is_blocked, pids)):
                return
            idle_since = now


def _stop(workers: Sequence[Worker]) -> None:
    for worker in workers:
        if process := worker.process:
            process.kill()


def _ending(run: Future[Outcome[T]], worker: Worker) -> Ending[T]:
    if run.done() or not (process := worker.process):
        return Ending(outcome := run.result(), line_of([outcome.stack.partition(" in serve\n")[0].splitlines()]))
    ending = Ending[T](None, is_blocked=silence.is_blocked(process.pid))
    with suppress(OSError):  # it has just ended
        return replace(ending, line=line_of(silence.stacks_of(process.pid, process.folder)))
    return ending


def run_together(
    processes: Isolated, probes: Sequence[Callable[[], T]], allowance: Allowance, patience: float
) -> list[Ending[T]]:
    """Each probe in a new worker. None of these is left afterwards."""
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(processes.new_worker())) for _ in probes]
        for worker in workers:  # so that every fork is made from this thread, and before there are others
            if (started := worker.run(int, Limits(START_SECONDS))).status != "done":
                return [Ending(replace(started, status="stalled"))]  # type: ignore[arg-type]
            processes.guards &= worker.guards
        pool = stack.enter_context(ThreadPoolExecutor(len(workers)))
        stack.callback(_stop, workers)
        limits = Limits(allowance.left + START_SECONDS)
        runs = {pool.submit(worker.run, probe, limits): worker for worker, probe in zip(workers, probes, strict=True)}
        _follow(runs, allowance, patience)
        return [_ending(run, worker) for run, worker in runs.items()]
