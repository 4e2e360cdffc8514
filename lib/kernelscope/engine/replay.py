"""What a repro calls: one variant of one check, judged again in a worker."""

from kernelscope.call.call import Call, as_call, name_of
from kernelscope.call.subject import Subject
from kernelscope.engine.checking import Checking
from kernelscope.engine.examination import Examination, allowance_of, examine
from kernelscope.engine.findings import what_happens
from kernelscope.engine.repro import shapes_of
from kernelscope.engine.variant import V
from kernelscope.engine.verdict import NOT_JUDGED, Verdict
from kernelscope.errors import KernelscopeError, UsageError
from kernelscope.results.result import Result
from kernelscope.worker.runner import OutOfTime

# A repro has one variant to judge, which must not fail for want of time.
REPLAY_SECONDS = 1800


class Reproduced(AssertionError):
    """The fault has shown again. `status` is how, such as wrong, raises or crash."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


def _described(subject: Subject, name: str, verdict: Verdict, variant: str) -> str:
    if verdict.detail:
        where = "".join(f"{difference.ref.name(subject)} " for difference in verdict.differences[:1])
        return f"{name} ({variant}): {where}{verdict.detail}"
    return what_happens(subject, name, verdict, f"({variant})")


def replay(
    check: type[Checking[V]], call: Call, variant: V, shapes: dict[str, tuple[int, ...]], *, gradients: bool
) -> None:
    """It returns only if the variant was judged and agreed. A crash or a hang ends the worker, and not this process."""
    name = name_of(as_call(call.fn, call.args, call.kwargs).fn)

    def work(examination: Examination) -> list[Result]:
        if (given := shapes_of(examination.subject)) != shapes:
            raise UsageError(f"This repro is for arguments of the shapes {shapes}, and was given {given}.")
        checking = check(examination)
        try:
            verdict = checking.replayed(variant, gradients)
        except OutOfTime:
            raise KernelscopeError(f"The repro of {name} did not finish in {REPLAY_SECONDS} s.") from None
        if verdict.status in NOT_JUDGED:
            raise KernelscopeError(f"The repro could not judge {name}: {verdict.detail}")
        if verdict.status != "ok":
            raise Reproduced(_described(checking.subject, name, verdict, checking.label(variant)), verdict.status)
        return [examination.result("replay", "It agreed.", decided=True)]

    (result,) = examine(call, name, allowance_of(REPLAY_SECONDS), work, investigation="replay", by_name=True)
    if result.findings:  # the call itself has crashed
        raise Reproduced(result.findings[0].summary, result.findings[0].kind)
    if not result.ok:
        raise KernelscopeError(f"The repro could not judge {name}: {result.untested[0]}")
