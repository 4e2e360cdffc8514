import copy
import html
import re
from dataclasses import replace
from pathlib import Path

import nbformat
import pytest
import torch
from playwright.sync_api import sync_playwright

import kernelscope as ks
from claims import visible
from kernelscope.report import evidence, terminal
from kernelscope.report.page import page_html
from kernelscope.report.report import NotebookRun, _index
from kernelscope.results.finding import Untested
from kernelscope.results.result import combine
from support import BASIC, CHROMIUM, HOSTILE, fake_comparison, hostile_result


@pytest.mark.parametrize("name", ["fit", "tune"])
def test_a_plan_is_in_the_verdict_at_the_top(name):
    result = ks.load(Path(__file__).parents[1] / f"results/saved/{name}.json")
    ks.write_report(result, "page.html")
    assert result.summary in visible("page.html").select_one(".verdict").text


@pytest.mark.slow
def test_the_top_of_a_page_has_the_errors_and_then_the_passes_under_the_names_that_they_were_given():
    x = torch.randn(3, 4)
    versions = {"after": torch.flatten, "before": lambda x: x.view(-1)}
    after, before = (ks.check_layouts(version, (x,), name="f") for version in versions.values())
    ks.write_report({"after": after, "before": before, "again": copy.deepcopy(before)}, "page.html")
    page = visible("page.html")
    top = [
        (each["class"][1], each.b.text, page.select_one(each.a["href"])) for each in page.select(".verdict .finding")
    ]
    assert [each[:2] for each in top] == [("error", "before:"), ("error", "again:"), ("answer", "after:")]
    assert [card.select_one(".subject").text.split()[-1] for *_, card in top] == ["before", "again", "after"]


def test_each_finding_of_a_check_links_to_the_card_of_the_check_that_made_it():
    result = ks.check(lambda x: x.view(-1) / x.amax(0).sum(), (torch.rand(3, 4),), only="layouts,empty")
    ks.write_report(result, "page.html")
    page = visible("page.html")
    cards = [page.select_one(each.a["href"]) for each in page.select(".verdict .finding")]
    assert [card.select_one(".topic").text for card in cards] == ["Memory layouts", "Empty inputs"]


def test_two_results_of_one_name_are_told_apart():
    one = fake_comparison(a=1e-4, b=2e-4)
    ks.write_report([one, one], "page.html")
    assert [each.text[-3:] for each in visible("page.html").select(".card .subject")] == ["(1)", "(2)"]


def test_a_page_stands_alone_and_opens_with_its_verdict():
    ks.write_report([hostile_result(), fake_comparison(a=1e-4, b=3e-4)], "a {b} é/page.html", title=HOSTILE)
    page = Path("a {b} é/page.html").read_text()
    assert re.findall("<h2[^>]*>(.*?)</h2>", page) == ["1 error", "Evidence", "Machine", "Machine"]
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert page.count("<img alt=") == 2
    assert "<script" not in page
    assert f"<h1>{HOSTILE}</h1>" in html.unescape(page)


def test_a_page_replaces_only_a_page():
    result = fake_comparison(a=1e-4, b=3e-4)
    ks.write_report(result, "page.html")
    ks.write_report({"my own name": result}, "page.html")
    assert "my own name" in Path("page.html").read_text()
    Path("mine.html").write_text("<p>mine")
    with pytest.raises(ks.KernelscopeError, match="holds something else"):
        ks.write_report(result, "mine.html")
    assert Path("mine.html").read_text() == "<p>mine"


@pytest.mark.parametrize("results", [[], "result.json", [1], None])
def test_only_results_make_a_page(results):
    with pytest.raises(ks.KernelscopeError, match="takes a Result"):
        ks.write_report(results, "page.html")


def test_thread_counts_do_not_make_a_second_machine():
    result = fake_comparison(a=1e-4, b=3e-4)
    ks.write_report([replace(result, machine={**result.machine, "threads": n}) for n in (2, 1, 2)], "page.html")
    assert re.findall("<th>threads</th><td>(.*?)<", Path("page.html").read_text()) == ["2, 1"]


@pytest.mark.slow
def test_a_page_a_cell_and_the_terminal_open_with_the_same_three_things():
    result = ks.check(lambda x: x.view(-1), (torch.randn(3, 4),), name="flat", only=BASIC)
    result = replace(result, untested=[Untested("other devices", "there is none.")])
    ks.write_report(replace(result, parts=[]), "page.html")
    texts = Path("page.html").read_text(), result._repr_html_(), "\n".join(list(terminal.lines(result))[1:])
    for text in map(html.unescape, (*texts, repr(result).partition("\n")[2])):
        places = [text.index(words) for words in (f"torch {torch.__version__}", "Write reshape", "other devices")]
        assert places == sorted(places)


@pytest.mark.slow
def test_code_on_a_page_says_in_its_first_line_what_it_needs():
    ks.write_report(ks.check_layouts(lambda x: x.view(-1), (torch.randn(3, 4),), timing=False), "page.html")
    script, code = (each.text for each in visible("page.html").select("pre"))
    with pytest.raises(AssertionError, match="view size"):
        exec(script, {})
    assert code.startswith("# Needs fn, args and kwargs")
    with pytest.raises(AssertionError, match="view size"):
        exec(code, {"fn": lambda x: x.view(-1), "args": (torch.randn(3, 4),), "kwargs": {}})


def test_the_index_opens_with_the_errors_of_every_notebook_and_counts_lessons_apart():
    def run(name, severity, **data):
        finding = ks.Finding(kind="k", severity=severity, key=name, summary=f"{name} fails", advice="", data=data)
        return NotebookRun(name, name, replace(fake_comparison(a=1e-4, b=2e-4), findings=[finding]), None)

    runs = [run("first", "warning"), run("old", "error", lesson=True), run("last", "error")]
    page = _index(runs, "today")
    assert "<h1>1 error and 1 warning, besides 1 finding in the stories</h1>" in page
    assert re.findall(r"(\w+) fails|<h2", page) == ["last", "first", "", "", "old"]
    assert runs[1].result.ok


def test_the_index_names_each_pages_subject_and_counts_its_gaps_beside_it():
    result = replace(fake_comparison(a=1e-4, b=2e-4), untested=[Untested("a GPU", "there is none.")])
    runs = [NotebookRun(name, name, replace(result, subject=f"{name}_net"), None) for name in ("one", "two")]
    Path("index.html").write_text(_index(runs, "today"))
    rows = visible("index.html").select("#pages ~ .finding .advice")
    assert [row.text.split(" · ")[:2] for row in rows] == [["one_net", "2 not checked"], ["two_net", "2 not checked"]]
    assert "_net" not in visible("index.html").select_one(".examined").text


def notebook_page(source, *results):
    outputs = [nbformat.v4.new_output("display_data", {"text/html": result._repr_html_()}) for result in results]
    cell = nbformat.v4.new_code_cell(source, execution_count=7, outputs=outputs, metadata={"tags": ["example"]})
    blocks = evidence.blocks(nbformat.v4.new_notebook(cells=[cell]), has_target=False)
    return page_html(combine(results, investigation="mine", subject="", details={}), "Mine", blocks=blocks)


def test_a_cell_has_the_number_and_the_lines_by_which_a_finding_cites_it():
    Path("page.html").write_text(notebook_page("x = 1\ny = 2", replace(fake_comparison(a=1e-4, b=2e-4), rows=[])))
    label = visible("page.html").select_one(".cell")
    assert (label.text, label.find_next("pre").text) == ("Cell 7", "x = 1\ny = 2")


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_no_figure_table_or_line_of_code_is_wider_than_a_phone():
    saved = Path(__file__).parents[1] / "results/saved"
    (atlas,) = ks.load(saved / "model_atlas.json")._leaves()
    many = [atlas.rows[0] | {"architecture": f"a_long_name_of_an_architecture_{n}"} for n in range(20)]
    text = notebook_page("x = " + " + ".join(["1"] * 60), fake_comparison(a=1e-4, b=2e-4), replace(atlas, rows=many))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(viewport={"width": 390, "height": 800})
        page.set_content(text)
        widths = page.eval_on_selector_all("html, pre", "all => all.map(each => each.scrollWidth)")
    assert max(widths) == 390
