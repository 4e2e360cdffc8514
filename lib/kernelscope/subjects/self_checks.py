"""Running checks of kernelscope's own code, for a machine that has none of its tests."""

from collections.abc import Callable, Mapping

from kernelscope.errors import describe_exception
from kernelscope.measure import machine
from kernelscope.measure.progress import progress_bar
from kernelscope.results.finding import Finding
from kernelscope.results.result import Result

# It says what is wrong, or returns None.
Check = Callable[[], str | None]


def _outcome(check: Check) -> tuple[str, str]:
    try:
        difference = check()
    except Exception as error:  # such as a kernel that this GPU's compiler rejects, which belongs in the saved file
        return "raises", describe_exception(error)
    return ("wrong", difference) if difference else ("passed", "")


def run_all(checks: Mapping[str, Check], investigation: str, subject: str, key: str, place: str) -> Result:
    rows: list[dict[str, str]] = []
    with progress_bar("checks") as progress:
        for name, check in checks.items():
            outcome, cause = _outcome(check)
            rows.append({"check": name, "outcome": outcome, "cause": cause})
            progress(len(rows) / len(checks))
    failed = [row for row in rows if row["outcome"] != "passed"]
    return Result(
        investigation=investigation,
        subject=f"{subject} on {place}",
        summary=f"{len(rows) - len(failed)} of {len(rows)} checks passed.",
        decided=True,
        machine=machine.facts(),
        findings=[
            Finding(
                kind=kind,
                severity="error",
                key=f"{kind}:{key}",
                summary=f"{subject} failed {own[0]['check']}: {own[0]['cause']}",
                advice="Do not rely on it on this device, and send the saved file to kernelscope's maintainers.",
                data={"checks": [row["check"] for row in own]},
            )
            for kind in ("wrong", "raises")
            if (own := [row for row in failed if row["outcome"] == kind])
        ],
        rows=rows,
    )
