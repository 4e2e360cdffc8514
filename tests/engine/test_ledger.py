"""The ledger fails closed, whatever goes wrong and at whichever stage."""

import os
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelscope as ks
from kernelscope.engine.judge import Judge
from kernelscope.engine.search import Search
from kernelscope.engine.verdict import Verdict
from kernelscope.results.finding import Untested
from kernelscope.results.ledger import Entry, Ledger, When, severity, verdict
from kernelscope.worker.runner import OutOfTime, Runner
from kernelscope.worker.watching import Outcome
from support import alarms

TRIGGERS = {
    "never": lambda x: False,
    "transposed": lambda x: x.stride() == (1, 4),
    "stepped": lambda x: x.stride() == (12, 2),
    "batch 3": lambda x: len(x) == 3,
    "empty": lambda x: not len(x),
    "float16": lambda x: x.dtype == torch.float16,
    "float64": lambda x: x.dtype == torch.float64,
    "three threads": lambda x: torch.get_num_threads() == 3,
    "gradients": lambda x: x.requires_grad,
    "now and then": lambda x: os.urandom(1)[0] < 8,
}
EFFECTS = {
    "wrong": lambda y: y + torch.arange(y.shape[1]),
    "NaN": lambda y: y * torch.nan,
    "raises": lambda y: y.no_such_method(),
    "crash": lambda y: os.abort(),
}
RETURNS = {
    "tensor": (lambda y: y, ["output"]),
    "several": (
        lambda y: {"y": y, "rest": (y.detach().float().numpy(), "text")},
        ["output['y']", "output['rest'][0]", "output['rest'][1]"],
    ),
    "generator": (lambda y: (y, (row for row in y)), ["output[0]", "output[1]"]),
}

faults = st.lists(st.tuples(st.sampled_from(list(TRIGGERS)), st.sampled_from(list(EFFECTS))), max_size=2)
failures = st.dictionaries(
    st.integers(1, 120), st.sampled_from(["out of time", "raised", "memory", "stalled"]), max_size=4
)


class Watcher:
    """It injects the failures into numbered probes, and notes what was planned and seen, without asking the ledger."""

    def __init__(self, patch, failures):
        self.planned, self.saw_a_difference, self.probes, self.is_late = {}, False, 0, False
        once, run, screen = Runner._once, Search.run, Judge.screen
        searches = []  # kept, so that no two have the same id

        def _once(runner, probe, patience):
            self.probes += 1
            self.is_late |= failures.get(self.probes) == "out of time"
            if self.is_late:
                raise OutOfTime
            return (
                Outcome(failures[self.probes], 0, message="injected")
                if self.probes in failures
                else once(runner, probe, patience)
            )

        def _run(search, variants):
            variants = list(variants)
            searches.append(search)
            # A check is begun anew if a run has damaged its worker.
            attempts = self.planned.setdefault(f"check_{search.rules.name}", {})
            attempts.setdefault(id(search), Counter()).update(map(search.rules.label, variants))
            return run(search, variants)

        def _screen(judge, variant):
            screened = screen(judge, variant)
            is_gross = not isinstance(screened, Verdict) and any(
                ref.kind == "output" and error > 0.9 for ref, error in screened.items()
            )
            self.saw_a_difference |= is_gross or (isinstance(screened, Verdict) and screened.status == "crash")
            return screened

        patch.setattr(Runner, "_once", _once)
        patch.setattr(Search, "run", _run)
        patch.setattr(Judge, "screen", _screen)


@pytest.mark.slow
@settings(max_examples=40)
@given(faults, failures, st.sampled_from(list(RETURNS)))
def test_nothing_that_was_planned_or_seen_is_lost(faults, failures, returns):
    wrap, leaves = RETURNS[returns]

    def call(x):
        y = x.tanh()
        for trigger, effect in faults:
            y = EFFECTS[effect](y) if TRIGGERS[trigger](x) else y
        return wrap(y)

    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        watcher = Watcher(patch, failures)
        try:
            result = ks.check(call, (torch.randn(4, 6),))
        except ks.KernelscopeError:
            assert ("now and then", "raises") in faults
            return
    if watcher.saw_a_difference:
        assert not result.headline.startswith("Correct"), result
    for part in result.parts:
        attempts = watcher.planned.get(part.investigation, {0: Counter()}).values()
        assert any(planned <= Counter(entry.what for entry in part.ledger) for planned in attempts), part
        values = {entry.what for entry in part.ledger if entry.is_value}
        assert set(leaves) <= values or not part.details.get("judged"), part
    assert result.ok == result.headline.startswith(("Correct", "CAUTION")) == (result.exit_status == 0)
    assert not (result.ok and returns == "generator")


@pytest.mark.parametrize(
    ("kind", "when", "unnamed", "named"),
    [
        ("wrong", When.AS_GIVEN, "error", "error"),
        ("raises", When.AS_GIVEN, "error", "error"),
        ("crash", When.ORDINARY, "error", "error"),
        ("wrong", When.IF_A_BATCH, "warning", "error"),
        ("wrong", When.OTHER_MODE, "warning", "error"),
        ("raises", When.ORDINARY, "warning", "error"),
        ("refuses", When.HINT, "note", "warning"),
        ("crash", When.DOUBTFUL, "warning", "warning"),
        ("raises", When.FAR_FETCHED, None, None),
    ],
)
def test_the_table_of_severities(kind, when, unnamed, named):
    assert (severity(kind, when, False), severity(kind, when, True)) == (unnamed, named)


def test_a_difference_that_a_check_forgets_to_report_is_no_pass():
    book = Ledger(entries=[Entry("one", "agreed"), Entry("another", "differed", "wrong")])
    assert verdict(book.findings(), book.untested()) == "NOT CHECKED"


@pytest.mark.slow
@pytest.mark.parametrize("effect", ["wrong", "crash"])
def test_a_fault_that_does_not_recur_is_kept_as_intermittent(effect):
    """One worker is set up to go wrong in a transposed run. The worker that replaces it is not."""
    verdict_of, set_up = Judge.verdict, []

    def call(x):
        return EFFECTS[effect](x) if x.stride() == (1, 4) and os.environ.get("GOES_WRONG") else x + 0

    def once(judge, variant):
        if variant.name == "transposed" and not set_up:
            set_up.append(judge.runner.run(lambda: os.environ.update(GOES_WRONG="1")))
        return verdict_of(judge, variant)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Judge, "verdict", once)
        result = ks.check(call, (torch.randn(4, 6),), only="layouts")
    assert not result.ok
    if effect == "wrong":
        assert [finding.cause for finding in alarms(result)] == ["repeat:wrong:intermittent"]
        assert any(entry.intermittent for entry in result.parts[0].ledger)


def test_a_variant_whose_reference_fails_is_listed():
    def call(x):
        assert x.dtype != torch.float32 or torch.get_num_threads() > 1
        return x * 2

    result = ks.check(call, (torch.randn(4, 6),), skip="layouts, empty, batch, precision, compile")
    assert (result.ok, result.untested[0].code) == (False, "the reference fails")


@pytest.mark.parametrize(("essential", "word"), [(True, "NOT CHECKED"), (False, "Correct")])
def test_a_gap_that_is_found_after_the_check_gets_the_verdict_anew(essential, word):
    result = ks.check_repeat(torch.sin, (torch.randn(3),))._with_untested([Untested("more", "why", essential)])
    assert (result.details["verdict"], result.ok, result.summary.startswith(word)) == (word, not essential, True)
