"""Results as HTML. Templates escape everything, so the user's names and exception texts stay text."""

import base64
from dataclasses import replace
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kernelscope.measure.statistics import Ratio
from kernelscope.quantities import format_bytes, format_seconds
from kernelscope.results.result import Result, tally

# The rest of a table is in the saved JSON.
MAX_ROWS_SHOWN = 150


def _cell(value: object, name: str = "") -> str:
    if value is None or value in ("", {}):
        return "–"
    if isinstance(value, dict):
        return ", ".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if name.endswith("seconds"):
        return format_seconds(value)
    if name.endswith(("bytes", "memory")):
        return format_bytes(value)
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.3g}"


def _figure(result: Result) -> dict[str, str] | None:
    # Imported here: a report's page is put together from figures that its notebook has drawn already.
    from kernelscope.views.figures import drawing_of, plot

    if not (drawing := drawing_of(result)):
        return None
    png = plot(replace(result, parts=[]))._repr_png_()
    return {"png": base64.b64encode(png).decode(), "caption": drawing.caption}


def _gain(row: dict[str, Any]) -> str:
    return f"{Ratio(row['ratio'], row['low'], row['high']).inverse()} as fast"


def _tone(result: Result) -> str:
    return result.findings[0].severity if result.findings else "clear" if result.decided else "undecided"


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"cell": _cell, "figure": _figure, "gain": _gain, "tone": _tone}
_TEMPLATES.globals |= {"tally": tally, "max_rows": MAX_ROWS_SHOWN}


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def result_html(result: Result) -> str:
    return render("result.html", result=result)
