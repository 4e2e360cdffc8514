"""An executed notebook as the blocks of a page: prose, folded code and static outputs."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import mistune

from kernelscope.reporting.execution import own_cells, strip_colours

# A cell with this tag is for JupyterLab alone: a widget, or the verdict that a page has at its top.
LAB_ONLY = "lab-only"

WIDGET = "application/vnd.jupyter.widget-view+json"
MAX_TEXT_CHARACTERS = 20_000


@dataclass(frozen=True)
class Block:
    kind: Literal["html", "code", "png", "text"]
    content: str


def _output(output: Any) -> Block | None:
    data = output.get("data", {})
    if WIDGET in data:
        return None
    if "text/html" in data:
        return Block("html", data["text/html"])
    if "image/png" in data:
        return Block("png", data["image/png"])
    text = strip_colours(output.get("text") or data.get("text/plain", ""))
    cut = "\n… (the rest is in the notebook)" if len(text) > MAX_TEXT_CHARACTERS else ""
    return Block("text", text[:MAX_TEXT_CHARACTERS] + cut) if text.strip() else None


def _prose(source: str) -> Block:
    """The page has its own title, and the notebook's headings go one level under its own."""
    markdown = mistune.create_markdown(escape=True, plugins=["table"])
    html = re.sub(r"<h1>.*?</h1>", "", str(markdown(source)), count=1)
    return Block("html", re.sub(r"<(/?)h([2-5])>", lambda match: f"<{match[1]}h{int(match[2]) + 1}>", html))


def blocks(node: Any) -> list[Block]:
    """Sections whose code showed nothing are left out, as the built-in subject's are when there is a target."""
    sections: list[list[Any]] = [[]]
    for cell in own_cells(node):
        if LAB_ONLY not in cell.metadata.get("tags", []):
            if cell.cell_type == "markdown" and cell.source.startswith("## "):
                sections.append([])
            sections[-1].append(cell)
    page: list[Block] = []
    for section in sections:
        made: list[Block] = []
        shown = sum(cell.cell_type == "code" for cell in section) == 0
        for cell in section:
            if cell.cell_type == "markdown":
                made.append(_prose(cell.source))
            elif outputs := [block for block in map(_output, cell.get("outputs", [])) if block]:
                made += [*outputs, Block("code", cell.source)]
                shown = True
        page += made if shown else []
    return page
