from dataclasses import replace
from pathlib import Path

import pytest
import torch

import kernelscope as ks
from claims import hold_page, hold_rows, visible
from kernelscope.examples.empty_tensors.costs import _summary
from kernelscope.report.figures.sweeps import without_drift
from kernelscope.report.prose import prose
from kernelscope.results.result import combine
from support import FakeClock, fake_comparison, fake_machine

CUT_LINE = ("y = " + "f(x, " * 20)[:80] + "…"


def page_of(*results):
    ks.write_report(results, "page.html")
    return combine(results, investigation="report", subject="", details={})


@pytest.fixture(scope="module")
def hurried():
    clock = FakeClock()
    return ks.compare({"a": clock.function(1), "b": clock.function(3)}, clock=clock, max_seconds=1)


def test_undecided_timings_are_listed_though_the_investigation_lists_none(hurried):
    hold_page("page.html", page_of(replace(hurried, untested=[])))
    assert "1 of 1 timing" in visible("page.html").select_one("#untested").text


@pytest.mark.parametrize(
    ("true", "false", "cause"),
    [
        ("1 of 1 timing", "nothing was", "left out"),
        ("only timed", "checked", "the answers"),
        ("1 warning</h2>", "2 warnings</h2>", "the heading"),
        ('href="#card-', 'href="#cart-', "leads nowhere"),
    ],
)
def test_a_page_that_is_not_true_is_noticed(hurried, true, false, cause):
    finding = ks.Finding(kind="k", severity="warning", key="k", summary="It is slow.", advice="")
    whole = page_of(
        replace(
            hurried,
            rows=[row | {"ratio": 1.0, "seconds": 1.0} for row in hurried.rows],
            summary="Timed.",
            findings=[finding],
        )
    )
    hold_page("page.html", whole)
    Path("page.html").write_text(Path("page.html").read_text().replace(true, false))
    with pytest.raises(AssertionError, match=cause):
        hold_page("page.html", whole)


def test_a_factor_is_that_of_the_times_beside_it_on_a_machine_that_drifts():
    result = fake_comparison(old=4e-4, new=1.25e-4)
    hold_rows(result)
    with pytest.raises(AssertionError, match="a factor and its times"):
        hold_rows(replace(result, rows=[result.rows[0], result.rows[1] | {"seconds": 1.1 * result.rows[1]["seconds"]}]))
    with pytest.raises(AssertionError, match="no row"):
        hold_rows(replace(result, summary="It is 9.9× faster."))


def test_the_curve_over_sizes_has_one_time_for_each_and_no_jump_from_drift():
    def window(number, speed, *sizes):
        steps = zip(sizes, (sizes[0], *sizes), strict=False)
        return [
            {"window": number, "purpose": "screen", "size": n, "seconds": speed * n, "ratio": n / m} for n, m in steps
        ]

    rows = window(1, 1e-6, 4, 6, 8) + window(2, 1.9e-6, 8, 12, 16)
    seconds = without_drift(replace(fake_comparison(a=1e-4, b=2e-4), rows=rows))
    assert [seconds[size] / seconds[4] for size in seconds] == pytest.approx([1, 1.5, 2, 3, 4], rel=1e-3)


@pytest.mark.slow
def test_the_pages_of_both_sweeps_are_true_and_a_guess_is_drawn(monkeypatch):
    clock = fake_machine(monkeypatch)

    def case(size=64):
        def call():
            threads = torch.get_num_threads()
            clock.spend((threads - 1) * 2e-4 + size * 1e-5 / threads * (3 if size > 100 else 1))

        return call, ()

    guessed = ks.examples.predict_threads(ks.scan_threads(case, [8, 96]), fork=2e-4)
    assert guessed.details["model"]["crossover"] == pytest.approx(40, rel=0.6)  # the fake machine drifts by 40%
    hold_page("page.html", page_of(guessed, ks.scan_sizes(case, [96, 104])))


def test_a_sweep_of_our_own_kernel_states_its_losses():
    rows = [
        {"name": name, "size": size, "ratio": ratio, "low": 0.9 * ratio, "high": 1.1 * ratio}
        for name, size, ratio in (("torch", 16, 1), ("ours", 16, 2), ("ours", 64, 1), ("ours", 256, 0.25))
    ]
    assert all(words in _summary(rows, "tokens") for words in ("2.0× slower", "4.0× faster"))


@pytest.mark.parametrize(
    ("sentence", "code"),
    [
        ("Run it under torch.set_num_threads(1) at rows=8.", ["torch.set_num_threads(1)", "rows=8"]),
        (
            "Make x contiguous with .clone(memory_format=torch.contiguous_format).",
            [".clone(memory_format=torch.contiguous_format)"],
        ),
        ("Cause: view (cell 3, line 12: return f(x.view(-1)) < 2).", ["return f(x.view(-1)) < 2"]),
        ("args[0] is 1.5× slower (1.4 to 1.6) in batch_norm's pass.", ["args[0]", "batch_norm"]),
        ("From rows=2,090, as after x[..., ::2], 3 fail.", ["rows=2,090", "x[..., ::2]"]),
        ('Use backend="eager" in net.1.mlp (net.py:31).', ['backend="eager"', "net.1.mlp", "net.py:31"]),
        ("Change: x = ks.repair_strides(x); then stop.", ["x = ks.repair_strides(x)"]),
        ("Run `kernelscope gpu --json FILE` there.", ["kernelscope gpu --json FILE"]),
        ("Cause: f (cell 3, line 2: a(b(c(d(e(x)))))).", ["a(b(c(d(e(x)))))"]),
        (f"Cause: f (cell 3, line 2: {CUT_LINE}). And 1 more.", [CUT_LINE]),
    ],
)
def test_code_in_a_sentence_is_set_as_code(sentence, code):
    Path("page.html").write_text(prose(sentence))
    page = visible("page.html")
    assert ([each.text for each in page.select("code")], page.text) == (code, sentence.replace("`", ""))


def test_a_term_is_explained_once_on_a_page():
    result = replace(fake_comparison(a=1e-4, b=2e-4), rows=[], summary="It fails with x stepped.")
    page_of(result, replace(result, summary="And with y stepped or cropped."))
    assert [each.text for each in visible("page.html").select("dfn")] == ["stepped", "cropped"]


def test_a_term_that_only_the_advice_uses_is_explained():
    finding = ks.Finding(kind="k", severity="error", key="k", summary="It fails.", advice="Make x contiguous.")
    page_of(replace(fake_comparison(a=1e-4, b=2e-4), rows=[], findings=[finding]))
    assert [each.text for each in visible("page.html").select(".verdict dfn")] == ["contiguous"]


def test_a_finding_names_its_subject_though_that_is_part_of_an_ops_name():
    finding = ks.Finding(kind="k", severity="error", key="k", summary="Cause: avg_pool2d.", advice="")
    result = replace(fake_comparison(a=1e-4, b=2e-4), rows=[])
    page_of(replace(result, subject="pool", findings=[finding]), result)
    assert visible("page.html").select_one(".verdict .finding b").text == "pool:"


def test_the_figure_of_a_search_has_the_time_that_its_sentence_gives():
    result = ks.load(Path(__file__).parents[1] / "results/saved/tune_chunks.json")
    drawn = [tuple(point) for axes in result.plot().axes for line in axes.lines for point in line.get_xydata()]
    assert (result.chunk_size, result.details["call_seconds"]) in drawn


def test_an_error_at_a_single_position_gets_one_whole_tick():
    result = ks.load(Path(__file__).parents[1] / "results/saved/check_batch.json")
    figure = replace(result, investigation="check_sequence", details={"errors": {"a leak": [[0, 0.5]]}}).plot()
    (axes,) = (each for each in figure.axes if each.get_xlabel() == "position")
    low, high = axes.get_xlim()
    assert [tick for tick in axes.get_xticks() if low <= tick <= high] == [0]


def test_a_narrow_page_has_the_half_precision_grid_as_a_table():
    page_of(result := ks.load(Path(__file__).parents[1] / "results/saved/check_precision.json"))
    labels = [" ".join(cell.text.split()) for cell in visible("page.html").select(".narrow tr + tr td:first-child")]
    assert labels == [row["variant"] for row in result.rows if row["check"] == "values"] != []


@pytest.mark.parametrize("has_layers", [True, False])
def test_and_keeps_the_picture_if_that_shows_the_layers_too(has_layers):
    result = ks.check_precision(torch.nn.Sequential(torch.nn.Linear(4, 4)), (torch.randn(3, 4),))
    page_of(replace(result, rows=[row for row in result.rows if has_layers or row["check"] != "range"]))
    assert len(visible("page.html").select("figure img:not(.has-table)")) == has_layers


def test_variants_with_long_names_that_begin_alike_each_keep_their_row():
    result = ks.load(Path(__file__).parents[1] / "results/saved/check_batch.json")
    rows = [result.rows[0] | {"variant": f"{'packed ' * 10}in row {n}"} for n in range(2)]
    page_of(replace(result, rows=rows))
    labels = [" ".join(cell.text.split()) for cell in visible("page.html").select(".matrix tr + tr td:first-child")]
    assert labels == [row["variant"] for row in rows]
