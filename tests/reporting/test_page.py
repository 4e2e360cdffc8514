import html
import re
from dataclasses import replace
from pathlib import Path

import pytest

import kernelscope as ks
from support import HOSTILE, fake_comparison, hostile_result


def test_a_page_stands_alone_and_opens_with_its_verdict():
    ks.write_report([hostile_result(), fake_comparison(a=1e-4, b=3e-4)], "a {b} é/page.html", title=HOSTILE)
    page = Path("a {b} é/page.html").read_text()
    assert re.findall("<h2[^>]*>(.*?)</h2>", page) == ["1 error", "Evidence", "Not tested", "Machine", "Machine"]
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
