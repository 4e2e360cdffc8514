import html
import sys
from dataclasses import replace

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import kernelscope as ks
from kernelscope.views.widgets import grain_explorer
from support import HOSTILE, FakeClock, hostile_result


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


def test_each_control_measures_again():
    explorer = grain_explorer((2, 2, 2), 2)
    for name, value in {"k": 5, "grain": 256}.items():
        before = explorer.view.value
        explorer.controls[name].value = value
        assert explorer.view.value != before
        assert "<img" in explorer.view.value
    assert explorer.result.details["shape"] == [2, 5, 2]
    assert 256 in set(explorer.result.table["grain"])
    explorer.controls["threads"].value = 1
    assert "every grain does the same" in explorer.view.value


def test_a_widgets_exception_is_shown_and_raised():
    explorer = grain_explorer((2, 2, 2), 1)
    explorer.measure = lambda **values: int("<b>")
    with pytest.raises(ValueError, match="invalid literal"):
        explorer.controls["m"].value = 3
    assert "&lt;b&gt;" in explorer.view.value
