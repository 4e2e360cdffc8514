"""What a rendered page says, held against the rows of its saved result."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

import kernelscope as ks

ONLY_TIMED = {"compare", "measure_overlap", "scan_sizes", "scan_threads", "time_ops", "trace_model"}

# Every factor in their sentences is that of one row.
QUOTE_THEIR_ROWS = ONLY_TIMED | {"cache_upkeep", "identity_test", "chunk_sizes", "check_layouts", "grain_rules"}

COUNTS = {
    "faster": r"(\d+) (?:faster,|beat one thread)",
    "slower": r"(\d+) (?:slower,|lost to it)",
    "same": r"(\d+) (?:tied and|matched it)",
    "inconclusive": r"and (\d+) (?:stayed )?undecided",
}


def visible(path):
    page = BeautifulSoup(Path(path).read_text(), "html.parser")
    for hidden in page.select(".in-cell"):
        hidden.decompose()
    return page


def with_its_parts(result):
    return [result, *(each for part in result.parts for each in with_its_parts(part))]


def factors_and_times(result):
    """Each ratio, with the two times that stand beside it."""
    timed = [row for row in result.rows if row.get("ratio") and row.get("seconds")]
    if result.investigation == "scan_sizes":
        return [(b["ratio"], b["seconds"], a["seconds"]) for a, b in pairwise(timed) if a["window"] == b["window"]]
    if "own_grain" in result.details:  # its grains run in up to two races, and only one baseline is kept
        return []

    def group(row):
        return None if result.investigation == "chunk_sizes" else (row.get("size"), row.get("batch"))

    baselines = {group(row): row["seconds"] for row in timed if row.get("verdict") == "baseline"}
    others = (
        row.get("serial_seconds")
        or row.get("baseline_seconds")
        or row.get("rival_seconds")
        or baselines.get(group(row))
        for row in timed
    )
    return [(row["ratio"], row["seconds"], other) for row, other in zip(timed, others, strict=True) if other]


def hold_rows(result):
    for ratio, seconds, other in factors_and_times(result):
        assert seconds / other == pytest.approx(ratio, rel=1e-3), (result.investigation, "a factor and its times")
    if result.investigation in QUOTE_THEIR_ROWS:
        sentences = " ".join([result.summary, *(finding.summary for finding in result.findings)])
        for before, said in re.findall(r"(undecided: |to )?([\d.,]+)× (?:faster|slower)", sentences):
            columns = {"undecided: ": ["low"], "to ": ["high", "ratio"], "": ["ratio"]}[before]
            factors = [max(row[name], 1 / row[name]) for row in result.rows for name in columns if row.get(name)]
            digit = 10 ** -len(said.partition(".")[2])
            assert any(abs(float(said.replace(",", "")) - each) <= 0.51 * digit for each in factors), (said, "no row")
    verdicts = Counter(row.get("verdict") for row in result.rows if not row.get("floor"))
    for verdict, pattern in COUNTS.items() if result.investigation in ("benchmark", "grain_map") else ():
        for said in re.findall(pattern, result.summary):
            assert int(said) == verdicts[verdict], (result.summary, "a count")


def hold_steps(steps, result):
    """The retelling of a search, against the result of `speed_up` that it was made from."""
    leads = sum(row["outcome"] == "leads" for row in steps.rows)
    assert re.match(rf"In {len(result.rows)} steps?, {leads} changes? took the lead", steps.summary), "a count"
    assert steps.details["last_race"] == result.details.get("gain"), "the last race"
    assert all(said in result.summary for said in re.findall(r"[\d.,]+× faster", steps.summary)), "the last race"


def hold_page(path, result):
    page = visible(path)
    own = [finding for finding in result.findings if not finding.is_story]
    for top in page.select("section.verdict:has(.examined)"):
        said = {severity: int(count) for count, severity in re.findall(r"(\d+) (error|warning|note)", top.h2.text)}
        listed = Counter(each["class"][1] for each in top.select(".error, .warning, .note"))
        assert said == listed == Counter(finding.severity for finding in own), "the heading"
    for answer in page.select(".verdict .answer"):
        card = page.select_one(answer.a["href"])
        said = answer.p.text.removeprefix(answer.select_one(".badge").text).removesuffix("Evidence")
        for label in answer.p.select("b"):
            said = said.strip().removeprefix(label.text)
        said = said.strip()
        assert said in " ".join(each.text for each in (card, *card.find_next_siblings())), "an answer is not its card's"
    cards, gaps = page.select(".card[id]"), page.select_one("#untested").text
    assert all(item.reason.replace("`", "") in gaps for item in result.untested), "left out"
    for part in result.parts:
        matching = " ".join(card.text for card in cards if part.summary in card.text)
        assert matching, (part.investigation, "has no card")
        assert all(item.reason.replace("`", "") in matching for item in part.untested), "left out"
        listed_in = [matching] if part.details.get("story") else [gaps, matching]
        if part.investigation in ONLY_TIMED and "off_by" not in part.details:
            assert "this only timed the call" in matching, "the answers"
        for each in with_its_parts(part):
            hold_rows(each)
            if undecided := sum(row.get("verdict") == "inconclusive" for row in each.rows):
                assert all(re.search(rf"(?<!\d){undecided} of \d+ timing", text) for text in listed_in), "left out"
    for steps, following in pairwise(result.parts):
        if steps.investigation == "search_steps":
            hold_steps(steps, following)
    labels = {each.text for each in page.select("p.cell")}
    for number in re.findall(r"\(cell (\d+), line", " ".join(finding.summary for finding in own)) if labels else ():
        assert f"Cell {number}" in labels, "a cited cell is not on the page"
    hold_links(path)


def hold_links(path):
    for link in visible(path).select("a[href]"):
        file, _, anchor = link["href"].partition("#")
        if not file.startswith("http"):
            target = Path(path).with_name(file) if file else Path(path)
            assert target.exists(), (link, "leads nowhere")
            assert not anchor or f'id="{anchor}"' in target.read_text(), (link, "leads nowhere")
            assert anchor or link.text != "Evidence", (link, "leads nowhere")


def hold_run(folder):
    results = {path: ks.load(path) for path in Path(folder).glob("*.json") if path.with_suffix(".html").exists()}
    for path, result in results.items():
        hold_page(path.with_suffix(".html"), result)
    own = Counter(each.severity for result in results.values() for each in result.findings if not each.is_story)
    heading = visible(Path(folder, "index.html")).h1.text
    assert {severity: int(count) for count, severity in re.findall(r"(\d+) (error|warning|note)", heading)} == own
    hold_links(Path(folder, "index.html"))
