"""From the rounds of an overlap measurement to what can be said of them."""

import math
from dataclasses import asdict
from statistics import median
from typing import Any

import torch

from kernelscope.measure import machine
from kernelscope.measure.lane import device_facts
from kernelscope.measure.race import BUSY
from kernelscope.profile.overlap.rounds import PARTS, Rounds
from kernelscope.quantities import format_factor, format_seconds, join_words, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result


def _caps(caps: list[int]) -> str:
    return f"cap{'s' if len(caps) > 1 else ''} {join_words([str(cap) for cap in caps])}"


def _unsettled(rounds: Rounds) -> str:
    return f"not settled in {plural(len(rounds.together[rounds.caps[0]]), 'round')}. Raise max_seconds."


def _choice(rounds: Rounds) -> tuple[str, int | None, str, list[Untested]]:
    """The outcome, the cap to use, the sentence that says so, and what is left open."""
    if not rounds.overlapped():
        return "no_overlap", None, "The two did not overlap, so no cap can be chosen.", []
    best, pays = rounds.shortest(), rounds.pays()
    ratio = rounds.ratio(best, "step")
    speed = "no faster than in turn" if pays is False and ratio.verdict == "inconclusive" else ratio.against("in turn")
    step = f"{format_seconds(rounds.typical_seconds(best, 'step'))} at cap {best}, {speed}"
    # A gain is real on a busy machine too. The lack of one may only mean that there was no core to gain on.
    if pays is None or not (pays or rounds.cores_were_free):
        untested = Untested("whether overlap pays", _unsettled(rounds) if rounds.cores_were_free else BUSY)
        return "undecided", None, f"Whether overlap pays is undecided: the shortest step is {step}.", [untested]
    if not pays:
        return "in_turn", None, f"Overlap does not pay: the shortest step is {step}.", []
    rivals = rounds.rivals()
    worse = [cap for cap, ratio in rivals.items() if ratio.verdict == "slower"]
    unclear = [cap for cap, ratio in rivals.items() if ratio.verdict not in ("slower", "same")]
    if rivals and not rounds.cores_were_free:
        worse, unclear = [], list(rivals)
    reason = _unsettled(rounds) if rounds.cores_were_free else BUSY
    open_ = [Untested(f"{_caps(unclear)} against cap {best}", reason)] if unclear else []
    if worse:
        sentence = f"Use cap {best}: the step is {step}, and it is longer at {_caps(worse)}."
        return "cap", best, sentence, open_
    if rivals and not unclear:
        return "any_cap", best, f"Overlap pays, and no cap differs: the step is {step}.", []
    others = join_words([f"{format_seconds(rounds.typical_seconds(cap, 'step'))} at cap {cap}" for cap in rivals])
    caveat = f" It is {others}, and which cap is best is undecided." if rivals else ""
    return "pays", best, f"Overlap pays: the step is {step}.{caveat}", open_


def _interference(rounds: Rounds, again: Rounds, subject: str, outcome: str, cap: int | None) -> Finding:
    (worst,), slowed = again.caps, [cap for cap in rounds.overlapped() if rounds.slowed(cap)]
    # The figures are those that are drawn. The second measurement has only confirmed them.
    ratio, alone = rounds.ratio(worst, "foreground"), median(rounds.baseline(worst, "foreground"))
    if cap is not None:
        advice = f"The whole step is still shorter than in turn, so overlap them at cap {cap}."
    elif outcome == "in_turn":
        advice = "Run them in turn, or free some of the device for the background and measure again."
    else:
        advice = "Measure for longer to see whether the whole step gains all the same."
    others = [other for other in slowed if other != worst]
    return Finding(
        kind="interference",
        severity="warning",
        key=f"interference:{subject}",
        summary=(
            f"{subject}: at cap {worst} the foreground is {ratio.against(f'its {format_seconds(alone)} alone')}"
            + (f", and it is slower at {_caps(others)} too." if others else ".")
        ),
        advice=advice,
        data={"cap": worst, "caps": slowed, "alone_seconds": alone, **asdict(ratio)},
    )


def _slowdown(rounds: Rounds, again: Rounds | None) -> tuple[bool | None, list[Untested]]:
    """Whether the foreground is slowed at some cap, and what is left open."""
    slowed = [cap for cap in rounds.overlapped() if rounds.slowed(cap)]
    unclear = [cap for cap in rounds.overlapped() if rounds.slowed(cap) is None]
    what = "the foreground's slowdown at {}".format
    # Beside a competing process, both a slowdown and its absence may be that process's doing.
    if not all(each.cores_were_free for each in (rounds, again) if each):
        return None, [Untested(what(_caps(rounds.overlapped())), BUSY)]
    untested = []
    if unclear:
        most = max(rounds.ratio(cap, "foreground").high for cap in unclear)
        bound = f"at most {format_factor(most)}× slower, but " if math.isfinite(most) else ""
        untested.append(Untested(what(_caps(unclear)), bound + _unsettled(rounds)))
    if again and again.slowed(again.caps[0]):
        return True, untested
    if slowed:
        return None, [*untested, Untested(what(_caps(slowed)), "a second measurement did not confirm it.")]
    return None if unclear else False, untested


def _rows(rounds: Rounds) -> list[dict[str, Any]]:
    return [
        {
            "cap": cap,
            "part": part,
            "seconds": rounds.typical_seconds(cap, part),
            "baseline_seconds": median(rounds.baseline(cap, part)),
            **asdict(ratio := rounds.ratio(cap, part)),
            "verdict": ratio.verdict,
            "overlap": rounds.overlap(cap),
        }
        for cap in rounds.caps
        for part in PARTS
    ]


def _timeline(rounds: Rounds) -> list[dict[str, Any]]:
    """Real steps, each of median length: one in turn, and one together for every cap."""
    chosen = [(rounds.best_in_turn, rounds.in_turn[rounds.best_in_turn]), *rounds.together.items()]
    middles = [(cap, sorted(steps, key=lambda step: step.seconds("step"))[len(steps) // 2]) for cap, steps in chosen]
    return [
        {"cap": cap, "together": step.together, "foreground": [*step.foreground], "background": [*step.background]}
        for cap, step in middles
    ]


def _samples(rounds: Rounds, prefix: str = "") -> list[dict[str, Any]]:
    spans = {
        f"{name}, cap {cap}": {
            part: [[float(f"{time:.5g}") for time in getattr(step, part)] for step in steps] for part in PARTS[:2]
        }
        for name, by_cap in (("in turn", rounds.in_turn), ("together", rounds.together))
        for cap, steps in by_cap.items()
    }
    return [asdict(series) | spans.get(name, {}) | {"name": prefix + name} for name, series in rounds.samples.items()]


def verdict(rounds: Rounds, again: Rounds | None, subject: str, device: torch.device) -> Result:
    """`again` measured the worst slowdown afresh, if there was one."""
    outcome, cap, summary, untested = _choice(rounds)
    slowed, unsure = _slowdown(rounds, again) if rounds.overlapped() else (None, [])
    if apart := [cap for cap in rounds.caps if cap not in rounds.overlapped()]:
        reason = (
            f"the two overlapped for at most {max(map(rounds.overlap, apart)):.0%} of the shorter one's time. "
            "One may hold the GIL, be too short to hand over, or return before its work is done."
        )
        untested.append(Untested(f"overlap at {_caps(apart)}", reason))
    if rounds.overlapped():
        least = min(map(rounds.overlap, rounds.overlapped()))
        summary += f" They overlapped for {least:.0%} of the shorter one's time"
        summary += f" at {_caps(rounds.overlapped())}" if apart else ""
        summary += {True: ", and the foreground is slowed.", False: ", with no interference.", None: "."}[slowed]
    return Result(
        investigation="measure_overlap",
        subject=subject,
        summary=summary,
        decided=outcome not in ("undecided", "no_overlap") or slowed is not None,
        machine=machine.facts(),
        findings=[_interference(rounds, again, subject, outcome, cap)] if again and slowed else [],
        untested=[*untested, *unsure],
        details={
            "outcome": outcome,
            "cap": cap,
            "interference": slowed,
            **device_facts(device),
            "timeline": _timeline(rounds),
        },
        rows=_rows(rounds),
        samples=_samples(rounds) + (_samples(again, "again: ") if again else []),
    )
