import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

import kernelscope as ks
from support import BASIC, errors, fake_comparison, kinds, scrambles


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({"skip": "compile"}, [f"check_{name}" for name in ("layouts", "empty", "batch", "precision", "repeat")]),
        ({"only": "all", "skip": "compile, batch, precision"}, ["check_layouts", "check_empty", "check_repeat"]),
        ({"only": " Empty "}, ["check_empty"]),
        ({"only": "empty, layouts", "skip": ["check_empty"]}, ["check_layouts"]),
    ],
)
def test_checks_are_chosen_by_name(options, parts):
    result = ks.check(torch.neg, (randn(3),), **options)
    assert ([part.investigation for part in result.parts], result.ok) == (parts, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"only": "layout"}, "Did you mean 'layouts'"), ({"only": "layouts", "skip": "layouts empty"}, "no check to run")],
)
def test_a_wrong_choice_names_its_cause(options, cause):
    with pytest.raises(ks.KernelscopeError, match=cause):
        ks.check(torch.neg, (randn(3),), **options)


@pytest.mark.slow
def test_a_target_is_checked():
    Path("ops.py").write_text("import torch\ndef flat(): return lambda x: x.view(-1), (torch.randn(3, 4),)")
    assert ks.check("ops.py:flat", only=BASIC).findings[0].data["source"] == "ops.py:2"


@pytest.mark.slow
def test_the_first_line_says_whether_it_is_right_what_was_not_checked_and_what_to_do():
    def first_line(fn, **options):
        return str(ks.check(fn, (randn(3, 4),), name="f", only=BASIC, **options)).splitlines()[0]

    assert first_line(torch.exp).endswith(
        "variants: other layouts and empty inputs. The call was compared with itself. "
        "ks.same compares it with a reference. "
        "Nothing to fix."
    )
    assert first_line(lambda image: scrambles(image)).startswith("check of f: WRONG result with image transposed: ")
    undecided = first_line(torch.exp, max_seconds=1e-6)
    assert undecided.startswith("check of f: NOT CHECKED. Not checked: other layouts; empty inputs.")
    assert "Raise max_seconds to " in undecided
    assert "Not checked: whether the answers are right" in fake_comparison(a=1e-4, b=2e-4).headline


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [1e-3, 0.3, 1.5])
def test_the_seconds_that_are_asked_for_are_enough(seconds):
    def slow(x):
        time.sleep(0.01)
        return x.exp()

    short = ks.check(slow, (randn(3, 4),), max_seconds=seconds)
    assert "out of time" in [item.code for item in short.untested]
    second = ks.check(slow, (randn(3, 4),), max_seconds=short.details["enough_seconds"])
    assert (second.ok, [item.code for item in second.untested]) == (True, ["not asked for"])


@pytest.mark.slow
def test_compile_is_checked_when_the_call_is_compiled_and_otherwise_the_result_says_how_to_ask():
    def part(fn):
        return next(
            each for each in ks.check(fn, (randn(3),), skip=BASIC).parts if each.investigation == "check_compile"
        )

    (item,) = part(torch.sin).untested
    assert (item.code, item.essential, 'only="compile"' in item.reason) == ("not asked for", False, True)
    assert part(torch.compile(lambda x: x.sin(), backend="eager")).details["judged"] > 0


@pytest.mark.slow
def test_each_outcome_reaches_a_pipe_before_the_next_check_ends():
    """Half precision comes last, and waits here until the line on layouts has been read."""
    code = (
        "import os, time, torch, kernelscope as ks\n"
        "def f(x):\n"
        "    time.sleep(0.01)\n"
        "    while x.dtype == torch.float16 and not os.path.exists('read'): time.sleep(0.01)\n"
        "    return x.exp()\n"
        "print(ks.check(f, (torch.randn(3, 4),)).parts[4].details['judged'])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        assert any(line.startswith("  other layouts: Correct") for line in run.stderr)
        Path("read").touch()
        assert run.stdout.read().strip() == "4"


def test_a_method_that_trains_is_not_run_as_a_case():
    class Trainer:
        model = nn.Linear(2, 2)

        def train(self):
            self.model.weight.data.zero_()
            return {"loss": 0.5}

    with pytest.raises(ks.KernelscopeError, match=r"write check\(fn, \(\)\)"):
        ks.check(Trainer().train)
    assert Trainer.model.weight.all()


@pytest.mark.slow
def test_a_check_that_does_not_apply_bars_no_pass_unless_none_applies():
    assert ks.check(torch.exp, (torch.tensor(1.0),), skip="compile").ok
    assert not ks.check(abs, (-1,)).ok
    assert not ks.investigate(abs, (-1,), max_seconds=2).ok


def several_ways_to_fail(boxes, scores, edges):
    return boxes.view(len(boxes), -1).sum(), scores.mean(), edges.max()


def test_failing_on_no_items_is_a_warning_with_its_line_by_name_and_one_note_otherwise():
    args = randn(3, 2, 2), randn(5), torch.arange(7)
    line = f"test_check.py:{several_ways_to_fail.__code__.co_firstlineno + 1}"
    by_name = ks.check_empty(several_ways_to_fail, args)
    assert [(f.severity, f.data["op"], f.data["source"]) for f in by_name.findings] == [
        ("warning", op, line) for op in ("view", "mean", "max")
    ]
    assert by_name.ok
    assert [finding.severity for finding in ks.check(several_ways_to_fail, args, skip="layouts").findings] == ["note"]


@pytest.mark.parametrize("shape", [(2, 3, 8, 8), (3, 8, 8)])
def test_an_image_of_no_height_or_channels_is_only_a_row(shape):
    def resize(image):
        return functional.interpolate(image if image.ndim == 4 else image[None], 4, mode="bilinear")

    result = ks.check_empty(resize, (randn(shape),))
    assert (result.findings, result.ok) == ([], True)
    assert list(result.table["status"]).count("refuses") == 3


def test_a_batch_that_captured_labels_would_fix_is_emptied_with_them():
    labels = torch.randint(4, (5,))
    assert (
        kinds(ks.check_empty(lambda logits: functional.cross_entropy(logits, labels), (randn(5, 4),)))[0] == "undefined"
    )


@pytest.mark.slow
def test_a_function_without_arguments_is_checked_by_what_it_refers_to():
    model, x = nn.Linear(4, 2), randn(3, 4)
    assert ks.check(lambda: model(x), (), only=BASIC).parts[1].ok
    assert errors(ks.check(lambda: model(scrambles(x)), (), only=BASIC))


@pytest.mark.slow
def test_a_fault_that_needs_weights_with_gaps_is_sought_only_by_check_layouts():
    scale = nn.Parameter(randn(4))

    def dense_kernel(x):
        return x * scale.as_strided((4,), (1,))

    assert errors(ks.check_layouts(dense_kernel, (randn(3, 4),), timing=False))
    result = ks.check(dense_kernel, (randn(3, 4),), only="layouts")
    assert (result.ok, result.findings) == (True, [])


def test_a_wrong_answer_on_an_image_of_no_height_is_an_error_only_by_name():
    def doubled(image):
        return image.repeat(1, 2, 1, 1) if image.shape[2] else image

    assert errors(ks.check_empty(doubled, (randn(2, 3, 4, 5),)))
    unnamed = ks.check(doubled, (randn(2, 3, 4, 5),), skip="layouts, batch, precision, repeat")
    assert [finding.severity for finding in unnamed.findings] == ["warning"]
