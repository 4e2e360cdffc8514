"""Sizes that fit, as settings for `Trials`: its race says which is the fastest, and its judge whether that is right."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from kernelscope.call.call import name_of
from kernelscope.engine.examination import DEFAULT_MAX_SECONDS, Examination, examine
from kernelscope.engine.judge import Judge
from kernelscope.engine.references import Reference
from kernelscope.engine.verdict import OF_VALUES, Verdict
from kernelscope.errors import KernelscopeError
from kernelscope.measure.memory import probe_memory_limit
from kernelscope.optimize.proofs import Proofs
from kernelscope.optimize.trials import Trial, Trials
from kernelscope.profile.changed_call import Change, Changed, keyword_change
from kernelscope.results.finding import Finding
from kernelscope.results.result import Result
from kernelscope.tuner.choices import DEFAULT_ARGUMENT, SMALL_SIZE
from kernelscope.tuner.survey import Survey
from kernelscope.worker.runner import Allowance

# A probe's time is that of a cold call under the profiler, so a heat takes the sizes within this factor of the best.
# Each race takes about so many seconds, within these numbers of rounds.
HEAT_FACTOR, HEAT_SIZES, HEAT_SECONDS = 1.6, 5, 0.4
FINAL_FACTOR, FINAL_SIZES, FINAL_SECONDS = 1.25, 4, 2.5
FEWEST_ROUNDS, MOST_ROUNDS = 2, 15

# Of sizes this close to the fastest, the smallest wins. Outside the race's own heap it pays the fewest page faults.
TIE_FACTOR = 1.02

# A warm call in a race is no slower than before, unless the machine was disturbed. Such a race is run again.
DISTURBED_FACTOR, ATTEMPTS = 1.2, 3

# Racing and judging take far fewer calls than this, even where a difference needs a closer look.
CALLS_ALLOWED = 200

RANDOM = "the function draws random numbers, and each size gives a row different ones."
LISTED = "the number of outputs changes with the size, as in a list of chunks. Join them with torch.cat."
ALONE = "no second size could be run."


@dataclass
class ChunkDecision:
    """There is no `pick` if sizes disagree and none is known to be right. `doubt` says why it could not be judged."""

    pick: int | None
    times: dict[int, float]
    findings: list[Finding] = field(default_factory=list)
    doubt: str = ""
    raced: dict[int, float] = field(default_factory=dict)  # the times of the last race, which are on one scale


def decide(survey: Survey, pick: int, *, races: bool = False) -> ChunkDecision:
    """`pick` is the cost model's. If it `races`, any size that has fitted in a full call may take its place."""
    call = survey.subject.call.with_keywords(**{survey.choices.argument: pick})
    decision = ChunkDecision(pick, dict(survey.times))

    def work(examination: Examination) -> list[Result]:
        trials = Trials(examination)
        with trials.running():
            if races:
                _race(trials, survey, decision)
            _Judging(examination, survey, decision).run()
        decision.doubt = trials.runner.allowance.shortfall() if trials.was_cut_short else decision.doubt
        return []

    allowance = Allowance(DEFAULT_MAX_SECONDS + CALLS_ALLOWED * max(survey.times.values(), default=0))
    limit = probe_memory_limit()
    try:
        for lost in examine(call, name_of(call.fn), allowance, work, investigation="tune_chunks", max_memory=limit):
            decision.doubt = lost.untested[0].reason
    except KernelscopeError as error:
        decision.doubt = str(error)
    return decision


def _setting(survey: Survey, size: int) -> tuple[Change]:
    return (keyword_change(survey.choices.argument, size),)


def _race(trials: Trials, survey: Survey, decision: ChunkDecision) -> None:
    """A heat and a final. A heat among a few slow calls is the final too."""
    times = decision.times
    racing = sorted(times)
    for factor, most, seconds in ((HEAT_FACTOR, HEAT_SIZES, HEAT_SECONDS), (FINAL_FACTOR, FINAL_SIZES, FINAL_SECONDS)):
        best = min(times[size] for size in racing)
        racing = [size for size in sorted(racing, key=times.__getitem__)[:most] if times[size] <= factor * best]
        rounds = max(FEWEST_ROUNDS, min(int(seconds / sum(times[size] for size in racing)), MOST_ROUNDS))
        attempts = []
        for _ in range(ATTEMPTS):
            runners = [Trial(Changed(_setting(survey, size)), seconds=times[size]) for size in racing]
            trials.given = runners[0]  # so that every time is on the scale of this race
            trials.rank(runners, rounds)
            attempts.append({size: runner.seconds for size, runner in zip(racing, runners, strict=True)})
            if runners[0].seconds <= DISTURBED_FACTOR * best:
                break
        raced = min(attempts, key=lambda attempt: sum(attempt.values()))
        if any(times[size] != raced[size] for size in racing):  # a race of one size, or one that failed, timed nothing
            decision.raced = raced
        times |= raced
        if FEWEST_ROUNDS * sum(times[size] for size in racing) > FINAL_SECONDS and len(racing) <= FINAL_SIZES:
            break
    best = min(times[size] for size in racing)
    decision.pick = min(size for size in racing if times[size] <= TIE_FACTOR * best)


class _Judging:
    """The pick is held against other sizes, its witnesses."""

    def __init__(self, examination: Examination, survey: Survey, decision: ChunkDecision) -> None:
        assert decision.pick
        self.examination, self.survey, self.decision, self.pick = examination, survey, decision, decision.pick
        self.subject, self.judge = examination.subject, Judge[Changed](examination.subject, examination.runner)
        self.proofs: dict[int, Proofs] = {}
        shapes = [each.values.shape for each in self.subject.arguments or self.subject.with_role("captured")]
        lengths = [length for shape in shapes for length in shape] if survey.rows is None else [survey.rows]
        self.longest = max(lengths, default=math.inf)
        # Which dimension a function's own loop runs along is unknown. These are the likely ones.
        self.lengths = {n for n in lengths if n > SMALL_SIZE and (n >= self.pick or n in (lengths[0], self.longest))}

    def _witnesses(self) -> Iterator[int]:
        """The nearest size that leaves another last chunk, and the smallest that has run."""
        pick, survey = self.pick, self.survey
        choices = survey.choices
        offered = choices.listed or range(choices.minimum, min(2 * pick, choices.maximum) + 1)
        nearest = sorted(offered, key=lambda size: (size > pick, abs(size - pick)))
        uneven = (size for size in nearest if size != pick and all(n % size != n % pick for n in self.lengths))
        yield from islice(filter(survey.allowed, uneven), 1)
        if (least := min(survey.times, default=pick)) < pick:
            yield least

    def _agrees_at_once(self, size: int, reference: int) -> bool:
        """One run of each, which is all that a large call gets unless something is amiss."""
        if not self.subject.is_large or self.subject.behavior.returns_graph:
            return False
        variant = Changed(_setting(self.survey, size), _setting(self.survey, reference))
        made = self.judge.reference(variant.reference())
        can_tell = isinstance(made, Reference) and not (made.expected.is_vacuous or made.seen.unknown)
        return can_tell and self.judge.verdict(variant).status == "ok"

    def _verdict(self, size: int, reference: int) -> Verdict:
        if self._agrees_at_once(size, reference):
            return Verdict("ok")
        proofs = self.proofs.setdefault(reference, Proofs(self.examination, _setting(self.survey, reference)))
        verdict = proofs.verdict(Changed(_setting(self.survey, size)))
        if verdict.status not in OF_VALUES:
            return verdict
        if self.subject.behavior.draws or self.subject.behavior.draws_outside_torch:
            return Verdict("untested", RANDOM)
        far_smaller = [each for each in self.survey.sizes if 2 * each <= min(size, reference)][-1:]
        own, *others = map(self._count_outputs, (size, reference, *far_smaller))
        if any(count != own for count in others):
            return Verdict("untested", LISTED)
        # Beside its outputs a function may keep its last chunk, whose shape is no part of its answer.
        differences = tuple(d for d in verdict.differences if d.ref.kind != "stored" or d.error < math.inf or not own)
        return replace(verdict, differences=differences) if differences else Verdict("ok")

    def _count_outputs(self, size: int) -> int:
        made = self.judge.reference(Changed(_setting(self.survey, size)))
        return sum(ref.kind == "output" for ref in made.seen.forms) if isinstance(made, Reference) else 0

    def run(self) -> None:
        decision, survey, pick = self.decision, self.survey, self.pick
        verdicts = {size: self._verdict(size, pick) for size in dict.fromkeys(self._witnesses())}
        others = [size for size in survey.sizes if size != pick and size not in verdicts and survey.allowed(size)]
        if others and all(verdict.status != "ok" for verdict in verdicts.values()):
            nearest = min(others, key=lambda size: abs(size - pick))
            verdicts[nearest] = self._verdict(nearest, pick)
        differing = {size: verdict for size, verdict in verdicts.items() if verdict.status in OF_VALUES}
        has_agreed = any(verdict.status == "ok" for verdict in verdicts.values())
        is_right = has_agreed and self._only_remainders_differ(differing)
        # The next call may bring other rows, unless there is no tensor to bring them in.
        if differing and (self.subject.arguments or not is_right):
            decision.findings = [self._finding(*next(iter(differing.items())))]
            decision.pick = pick if is_right else self._whole()
        elif not has_agreed:
            decision.doubt = next((verdict.detail or verdict.status for verdict in verdicts.values()), ALONE)

    def _only_remainders_differ(self, differing: dict[int, Verdict]) -> bool:
        """Whether the pick divides the rows, and the sizes that differ do not and are no candidates."""

        def divides(size: int) -> bool:
            return all(length % size == 0 for length in self.lengths)

        return divides(self.pick) and not any(divides(size) or size in self.survey.sizes for size in differing)

    def _whole(self) -> int | None:
        """The largest size that fits, if it is shown to hold every row. That is the call without chunks."""
        size, longest, choices = self.survey.bounds.low or 0, self.longest, self.survey.choices
        if self.survey.rows is not None:
            return size if size >= longest else None
        # A function's own loop may skip a chunk that is not full, so the size must agree with one that is just full.
        can_be_shown = size > longest >= choices.minimum and (not choices.listed or longest in choices.listed)
        return size if can_be_shown and self._verdict(int(longest), size).status == "ok" else None

    def _finding(self, size: int, verdict: Verdict) -> Finding:
        subject, argument, sizes = self.subject, self.survey.choices.argument, sorted((size, self.pick))
        first = verdict.differences[0]
        between = f"chunk sizes {sizes[0]:,} and {sizes[1]:,}"
        if argument != DEFAULT_ARGUMENT:
            between = f"{argument}={sizes[0]} and {argument}={sizes[1]}"
        calls = [f"{name} = fn(*args, **kwargs, {argument}={each})" for name, each in zip("ab", sizes, strict=True)]
        has_repro = first.ref.kind == "output" and not (self.survey.writes_arguments or verdict.detail)
        advice = "Look for a step that mixes the rows of a chunk, such as a mean or a softmax, and at the last chunk."
        if first.ref.is_gradient:
            advice = "Weigh each chunk's loss by its share of the rows before you call backward on it."
        return Finding(
            kind=verdict.status,
            severity="error",
            key=f"{verdict.status}:{self.examination.name}:{argument}",
            cause=f"chunks:{verdict.status}",
            summary=f"Between {between}, {first.ref.name(subject)} {first} {verdict.detail}".rstrip() + ".",
            advice=advice,
            data={"sizes": sizes, "where": first.ref.label(subject)},
            repro="\n".join(["import torch", *calls, "torch.testing.assert_close(a, b)"]) if has_repro else None,
        )
