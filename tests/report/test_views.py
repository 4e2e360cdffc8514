import html
import math
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text

import kernelscope as ks
from kernelscope.examples.widgets import grain
from kernelscope.measure.statistics import Ratio
from support import HOSTILE, FakeClock, fake_comparison, hostile_result


def test_the_users_text_stays_text_in_html():
    page = hostile_result()._repr_html_()
    assert "<script" not in page
    assert html.unescape(page).count(HOSTILE) >= 6


@pytest.mark.filterwarnings("error")
def test_the_users_text_stays_text_in_a_figure():
    figure = hostile_result().plot()
    assert isinstance(figure, Figure)
    assert figure._repr_png_().startswith(b"\x89PNG")  # as a formula it would not parse
    assert any("$\\bad{$" in text.get_text() for text in figure.findobj(Text))
    assert "matplotlib.pyplot" not in sys.modules or not sys.modules["matplotlib.pyplot"].get_fignums()


def test_results_with_no_interval_or_no_measurement_still_draw():
    clock = FakeClock()
    hurried = ks.compare({"a": clock.function(1), "b": clock.function(1)}, clock=clock, max_seconds=1)
    assert "too few rounds" in hurried._repr_html_()
    assert "nothing was measured" in replace(hurried, rows=[]).plot().texts[0].get_text()


@pytest.mark.slow
def test_each_control_measures_again():
    explorer = grain((2, 2, 2), 2)
    for name, value in {"k": 5, "grain": 256}.items():
        before = explorer.view.value
        explorer.controls[name].value = value
        assert explorer.view.value != before
        assert "<img" in explorer.view.value
    assert explorer.result.details["shape"] == [2, 5, 2]
    assert 256 in set(explorer.result.table["grain"])
    explorer.controls["threads"].value = 1
    assert "needs at least two threads" in explorer.view.value


def test_a_widgets_exception_is_shown_and_raised():
    explorer = grain((2, 2, 2), 1)
    explorer.measure = lambda **values: int("<b>")
    with pytest.raises(ValueError, match="invalid literal"):
        explorer.controls["m"].value = 3
    assert "&lt;b&gt;" in explorer.status.value


def texts(result):
    figure = result.plot()
    figure._repr_png_()
    return [text.get_text() for text in figure.findobj(Text)]


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ((1 / 3.4, 1 / 3.6, 1 / 3.2), "3.4× faster than torch (3.2 to 3.6)"),
        ((1.25, 1.2, 1.3), "1.25× slower than torch (1.20 to 1.30)"),
        ((1.01, 0.99, 1.02), "as fast as torch (within 4%)"),
        ((0.8, 0.5, 1.25), "perhaps 1.25× faster than torch (undecided: 0.80 to 2.00)"),
        ((2000, 0, math.inf), "perhaps 2,000× slower than torch (too few rounds for an interval)"),
    ],
)
def test_how_a_speed_reads(figures, words):
    assert Ratio(*figures).against("torch") == words


@pytest.mark.parametrize("factor", [1.3, 3.4, 40, 1500])
def test_a_figure_gives_the_speed_of_its_sentence_and_no_exponent(factor):
    result = fake_comparison(old=1e-4 * factor, new=1e-4)
    (speed,) = re.findall(r"[\d.,]+× faster", result.summary)
    assert any(text.startswith(f"{speed}\ntakes") for text in texts(result))
    assert not any(re.search(r"\de[+-]", text) for text in texts(result))


@pytest.mark.filterwarnings("error")
def test_a_name_that_no_font_has_is_no_row_of_boxes():
    drawn = "".join(texts(fake_comparison(名前=1e-4, b󠄀𓀀=2e-4)))
    assert "名前" in drawn or "\\u540d\\u524d" in drawn


def test_a_timing_on_busy_cores_says_so_in_its_sentence_and_its_figure(monkeypatch):
    monkeypatch.setattr("kernelscope.measure.race.cores_are_free", lambda threads: False)
    result = ks.compare({"a": int, "b": float}, max_seconds=0.01)
    assert "cores were busy" in result.summary
    assert any("cores were busy" in text for text in texts(result))


def test_an_untested_layout_is_not_drawn_like_one_that_passed():
    result = ks.check_layouts(torch.relu, (torch.randn(3, 4),), timing=False)
    doubtful = replace(result, rows=[result.rows[0] | {"status": "untested"}, *result.rows[1:]])
    hatched = [sum(bool(patch.get_hatch()) for patch in each.plot().axes[0].patches) for each in (result, doubtful)]
    assert hatched[0] == 0 < hatched[1]


def test_the_figure_of_a_plan_names_each_of_its_parts_in_full():
    result = ks.load(Path(__file__).parents[1] / "results/saved/speed_up.json")
    plan = "channels_last input + 53 batch norms folded into channels_last weights + torch.compile with freezing"
    figure = replace(result, rows=[result.rows[0] | {"change": plan}]).plot()
    assert plan in [" ".join(text.get_text().split()) for text in figure.findobj(Text)]
