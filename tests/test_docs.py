"""The manual against the package: its examples, its links and its lists of names."""

import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest

import kernelscope as ks
from kernelscope.frontends.cli import main
from kernelscope.report import notebooks, parameters
from support import ROOT, kernelscope, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INDEX = (ROOT / "docs/api.md").read_text()
BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
END_OF_BLOCK = "<end of block>"

# The recipes that use these are run only where the packages are installed.
TRAINERS = {"accelerate": "transformers.Trainer(", "lightning": "lightning.Trainer("}


def examples(page, language):
    """Each block of code, with the kind and the text of the output that the page shows for it, if it shows any."""
    blocks = BLOCK.findall(page.read_text())
    for (kind, code), (next_kind, shown) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if kind == language:
            yield (code, next_kind, shown) if next_kind.startswith("text") else (code, None, "")


def is_shown_by(printed, shown):
    """Line breaks do not count, nor do the names and numbers of source lines. `…` stands for anything."""

    def plain(text):
        return " ".join(re.sub(r"\(\w+\.py:\d+\)", "(a line)", text).split())

    pattern = ".*".join(re.escape(piece.strip()) for piece in plain(shown).split("…"))
    return re.fullmatch(pattern, plain(printed)) is not None


def test_output_that_differs_from_the_page_is_noticed():
    assert is_shown_by("Cause: view\n  (a.py:3). More.", "Cause: view (b.py:9). …")
    assert not is_shown_by("Cause: mean (a.py:3). More.", "Cause: view (a.py:3). …")
    assert not is_shown_by("Cause: view (a.py:3). More.", "Cause: view (a.py:3).")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda p: p.stem)
def test_the_examples_print_what_the_page_shows(page):
    blocks = list(examples(page, "python"))
    if not all(map(find_spec, TRAINERS)):
        blocks = [block for block in blocks if not any(name in block[0] for name in TRAINERS.values())]
    Path("cases.py").write_text("".join(f"{code}\nprint({END_OF_BLOCK!r})\n" for code, _, _ in blocks))
    done = python("import runpy, torch; torch.manual_seed(0); runpy.run_path('cases.py', run_name='__main__')")
    assert done.returncode == 0, done.stderr
    outputs = done.stdout.split(END_OF_BLOCK)[:-1]

    Path("cases.py").write_text("\n".join(code for code, _, _ in blocks))
    commands = list(examples(page, "sh"))
    outputs += [kernelscope(*shlex.split(command)[1:]).stdout for command, _, _ in commands]

    for (_, kind, shown), printed in zip(blocks + commands, outputs, strict=True):
        if kind == "text timed":  # what follows the opening depends on the machine's speed
            assert printed.strip().partition(":")[0] == shown.partition(":")[0]
        elif kind:
            assert is_shown_by(printed, shown), printed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_the_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_pages_that_the_code_cites_exist():
    sources = [*(ROOT / "lib").rglob("*.py"), *(ROOT / "notebooks").glob("*.ipynb")]
    cited = {page for source in sources for page in re.findall(r"docs/\w+\.md", source.read_text())}
    assert [page for page in cited if not (ROOT / page).exists()] == []


def listed(home):
    rows = re.findall(rf"^\| {re.escape(home)}.*? \| (.*) \|$", INDEX, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(rows)))


def test_the_index_lists_the_public_names_and_commands():
    assert listed("`ks`") == set(ks.__all__) - {"kernels", "tuner"}
    for package in ("kernels", "tuner", "widgets", "examples"):
        assert listed(f"`ks.{package}`") == set(getattr(ks, package).__all__)
    assert listed("the command") == set(main.commands)


def test_every_public_name_has_a_docstring():
    public = [getattr(home, name) for home in (ks, ks.kernels, ks.tuner, ks.examples) for name in home.__all__]
    assert [each for each in public if not each.__doc__] == []


def test_the_notebooks_parameters_are_those_that_the_page_lists():
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", (ROOT / "docs/notebooks.md").read_text(), re.MULTILINE)
    declared = {notebook.name: notebook.declared for notebook in notebooks.find(list(notebooks.packaged()))}
    shown = {name: re.findall(r"\w+", row) for names, row in rows for name in re.findall(r"\w+", names)}
    assert {name: [*own, "save_to"] for name, own in shown.items()} == declared


def test_the_help_explains_every_parameter_of_a_notebook():
    explained = kernelscope("report", "--help").output.partition("The parameters")[2]
    assert set(parameters.PARSERS) <= set(re.findall(r"\w+", explained))
