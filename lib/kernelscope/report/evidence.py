"""An executed notebook as the blocks of a page: prose, folded code and static outputs."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import mistune

from kernelscope.report.execution import own_cells, strip_colours

# A cell with this tag is for JupyterLab alone: a widget, or the verdict that a page has at its top.
LAB_ONLY = "lab-only"

# A cell with this tag holds or discusses the notebook's own example. Its code is shown open, and a target replaces it.
EXAMPLE = "example"

WIDGET = "application/vnd.jupyter.widget-view+json"
MAX_TEXT_CHARACTERS = 20_000


@dataclass(frozen=True)
class PagePart:
    kind: Literal["html", "code", "shown", "png", "text"]
    content: str
    cell: int | None = None  # the number by which a finding cites this code


def _output(output: Any) -> PagePart | None:
    data = output.get("data", {})
    if WIDGET in data:
        return None
    if "text/html" in data:
        return PagePart("html", data["text/html"])
    if "image/png" in data:
        return PagePart("png", data["image/png"])
    text = strip_colours(output.get("text") or data.get("text/plain", ""))
    cut = "\n… (the rest is in the notebook)" if len(text) > MAX_TEXT_CHARACTERS else ""
    return PagePart("text", text[:MAX_TEXT_CHARACTERS] + cut) if text.strip() else None


def _prose(source: str) -> PagePart:
    """The page has its own title, and the notebook's headings go one level under its own."""
    markdown = mistune.create_markdown(escape=True, plugins=["table"])
    html = re.sub(r"<h1>.*?</h1>", "", str(markdown(source)), count=1)
    return PagePart("html", re.sub(r"<(/?)h([2-5])>", lambda match: f"<{match[1]}h{int(match[2]) + 1}>", html))


def _section(cells: list[Any]) -> list[PagePart]:
    """Nothing if its code showed nothing, as the built-in subject's does when there is a target."""
    made: list[PagePart] = []
    is_about_the_example = bool(cells) and EXAMPLE in cells[0].metadata.get("tags", [])
    has_content = is_about_the_example or not any(cell.cell_type == "code" for cell in cells)
    for cell in cells:
        if cell.cell_type == "markdown":
            made.append(_prose(cell.source))
            continue
        outputs = [block for block in map(_output, cell.get("outputs", [])) if block]
        has_content |= bool(outputs)
        if EXAMPLE in cell.metadata.get("tags", []):
            made += [PagePart("shown", cell.source, cell.execution_count), *outputs]
        elif outputs:
            made += [*outputs, PagePart("code", cell.source, cell.execution_count)]
    return made if has_content else []


def blocks(node: Any, *, has_target: bool) -> list[PagePart]:
    left_out = {LAB_ONLY, EXAMPLE} if has_target else {LAB_ONLY}
    sections: list[list[Any]] = [[]]
    for cell in own_cells(node):
        if left_out.isdisjoint(cell.metadata.get("tags", [])):
            if cell.cell_type == "markdown" and cell.source.startswith("## "):
                sections.append([])
            sections[-1].append(cell)
    introduction = [_prose(cell.source) for cell in sections[0] if cell.cell_type == "markdown"]
    return (_section(sections[0]) or introduction) + [b for cells in sections[1:] for b in _section(cells)]
