"""The atlas by family of operators, or operator by operator when there are few."""

from collections.abc import Sequence

from matplotlib.figure import FigureBase
from matplotlib.patches import Patch

from kernelscope.checks.registry import CHECKS
from kernelscope.examples.op_atlas.entries import INVESTIGATION, UNTESTED, checks_in
from kernelscope.report.figures import style
from kernelscope.report.figures.style import BAD, COSTLY, FINE
from kernelscope.results.result import Result

MAX_NAMED = 12
FAMILIES = ("nn.functional", "linalg", "fft", "special", "masked")

# The label, colour and hatching of each status.
LOOKS = {
    "error": ("error", BAD, "//"),
    "warning": ("warning", COSTLY, ".."),
    "ok": ("no fault found", FINE, ""),
    UNTESTED: ("untested", "white", ""),
}

# A narrower share of a bar has no room for its count.
MIN_LABELLED_SHARE = 0.07


def _groups(rows: Sequence[style.Row]) -> dict[str, list[style.Row]]:
    if len(rows) <= MAX_NAMED:
        return {row["operator"].removeprefix("nn.functional."): [row] for row in rows}
    families: dict[str, list[style.Row]] = {name: [] for name in (*FAMILIES, "others")}
    for row in rows:
        families[next((name for name in FAMILIES if row["operator"].startswith(f"{name}.")), "others")].append(row)
    return {f"{name} ({len(members)})": members for name, members in families.items() if members}


def draw_atlas(result: Result, figure: FigureBase) -> None:
    groups = _groups(result.rows)
    checks = checks_in(result.rows)
    for axes, check in zip(figure.subplots(1, len(checks), sharey=True, squeeze=False).flat, checks, strict=True):
        for y, rows in enumerate(groups.values()):
            left = 0.0
            for status, (text, colour, hatch) in LOOKS.items():
                if count := sum(row[check] == status for row in rows):
                    share = count / len(rows)
                    axes.barh(y, share, 0.75, left, color=colour, hatch=hatch, edgecolor=style.GREY, linewidth=0.5)
                    if share >= MIN_LABELLED_SHARE:
                        label, ground = (
                            text if len(result.rows) <= MAX_NAMED else count,
                            {"fc": colour, "lw": 0, "pad": 1},
                        )
                        axes.text(left + share / 2, y, label, ha="center", va="center", size=9, bbox=ground)
                    left += share
        faulty = sum(row[check] == "error" for row in result.rows)
        title = (
            f"{CHECKS[check].title}: {faulty or 'none'} with an error"
            if len(checks) < 3
            else f"{check}\n{faulty or 'none'} wrong"
        )
        axes.set(title=title, xlim=(-0.01, 1.01), xticks=[])
        axes.set_yticks(range(len(groups)), [style.tick_label(name) for name in groups], size=9)
        axes.set_ylim(len(groups) - 0.5, -0.5)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.grid(False)
    keys = [Patch(fc=colour, ec=style.GREY, hatch=hatch, lw=0.5, label=text) for text, colour, hatch in LOOKS.values()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))


DRAWINGS = {
    INVESTIGATION: style.Drawing(draw_atlas, "An operator counts by its worst finding. A refusal is no fault.", 3.4),
}
