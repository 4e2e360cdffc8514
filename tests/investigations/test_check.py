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

    assert first_line(torch.exp).endswith("variants: other layouts and empty inputs. Nothing to fix.")
    assert first_line(lambda image: scrambles(image)).startswith(
        "check of f: WRONG with other layouts: 1 error. To do: Pass image "
    )
    undecided = first_line(torch.exp, max_seconds=1e-6)
    assert undecided.startswith("check of f: NOT CHECKED. Not checked: layouts")
    assert "Raise max_seconds to " in undecided
    assert "Not checked: whether the answers are right" in fake_comparison(a=1e-4, b=2e-4).headline


@pytest.mark.slow
def test_the_seconds_that_are_asked_for_are_enough():
    def slow(x):
        time.sleep(0.05)
        return x.exp()

    short = ks.check(slow, (randn(3, 4),), only="layouts", max_seconds=1)
    assert not short.ok
    enough = int(short.untested[0].reason.rpartition(" ")[2].rstrip("."))
    assert ks.check(slow, (randn(3, 4),), only="layouts", max_seconds=2 * enough).ok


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
    assert [finding.severity for finding in ks.check(several_ways_to_fail, args, only="empty").findings] == ["note"]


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
def test_a_fault_that_needs_weights_with_gaps_is_an_error_only_by_name():
    scale = nn.Parameter(randn(4))

    def dense_kernel(x):
        return x * scale.as_strided((4,), (1,))

    assert errors(ks.check_layouts(dense_kernel, (randn(3, 4),), timing=False))
    result = ks.check(dense_kernel, (randn(3, 4),), only="layouts")
    assert (result.ok, {finding.severity for finding in result.findings}) == (True, {"note"})


def test_a_wrong_answer_on_an_image_of_no_height_is_an_error_only_by_name():
    def doubled(image):
        return image.repeat(1, 2, 1, 1) if image.shape[2] else image

    assert errors(ks.check_empty(doubled, (randn(2, 3, 4, 5),)))
    assert [finding.severity for finding in ks.check(doubled, (randn(2, 3, 4, 5),), only="empty").findings] == [
        "warning"
    ]
