import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

import kernelscope as ks
from kernelscope.report.figures.drawing import DRAWINGS
from kernelscope.results import storage
from kernelscope.results.finding import Untested
from kernelscope.results.result import combine
from support import fake_comparison

SAVED = Path(__file__).parent / "saved"


def finding(severity, key="k"):
    return ks.Finding(kind="cliff", severity=severity, key=key, summary="s", advice="a", data={"high": math.inf})


@pytest.fixture(scope="module")
def result():
    return fake_comparison(old=1e-4, new=2e-4)


def test_findings_come_worst_first(result):
    mixed = replace(result, findings=[finding("note"), finding("error"), finding("warning")])
    assert [f.severity for f in mixed.findings] == ["error", "warning", "note"]


def test_ok_needs_a_decision_and_no_error(result):
    assert replace(result, findings=[finding("warning")]).ok
    assert not replace(result, findings=[finding("error")]).ok
    assert not replace(result, decided=False).ok


def test_a_saved_result_is_strict_json_and_opens_whole(result):
    whole = combine([replace(result, findings=[finding("note")])], investigation="n", subject="é\udc80", details={})
    whole.save("é {a} b.json")
    document = json.loads(Path("é {a} b.json").read_text(), parse_constant=pytest.fail)
    assert document["format_version"] == 1
    assert len(document["parts"][0]["samples"][0]["seconds"]) >= 10
    assert ks.load("é {a} b.json") == whole


def test_parts_that_share_a_cause_report_it_once(result):
    parts = [replace(result, investigation=name, findings=[finding("note", key)]) for name, key in ("xa", "ya", "yb")]
    whole = combine(parts, investigation="n", subject="s", details={})
    assert [f.key for f in whole.findings] == ["a", "b"]
    assert len(whole.table) == 6


def test_a_failed_save_leaves_the_earlier_file(result, monkeypatch, tmp_path):
    result.save("r.json")

    def fail_midway(path, text, **options):
        path.write_bytes(text[:10].encode())
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fail_midway)
    with pytest.raises(ks.KernelscopeError, match="No space"):
        replace(result, subject="newer").save("r.json")
    assert ks.load("r.json") == result
    assert [path.name for path in tmp_path.iterdir()] == ["r.json"]


def test_save_replaces_another_kind_of_file_only_on_request(result):
    Path("notes.json").write_text('{"mine": 1}')
    with pytest.raises(ks.KernelscopeError, match="overwrite=True"):
        result.save("notes.json")
    assert Path("notes.json").read_text() == '{"mine": 1}'
    result.save("notes.json", overwrite=True)
    assert ks.load("notes.json") == result


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor_opens(result, encoding):
    result.save("r.json")
    text = json.dumps(json.loads(Path("r.json").read_text()), indent="\t").replace("\n", "\r\n")
    Path("r.json").write_bytes(text.encode(encoding))
    assert ks.load("r.json") == result


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("[1]", "not a saved result"),
        ('{"format": "kernelscope.result", "format_version": 99}', "Upgrade"),
        ('{"format": "kernelscope.result", "format_version": 1}', "damaged at investigation"),
    ],
)
def test_a_file_that_cannot_be_opened_names_the_cause(text, cause):
    Path("r.json").write_text(text)
    with pytest.raises(ks.KernelscopeError, match=cause):
        ks.load("r.json")


def test_a_missing_or_oversized_file_is_refused():
    with pytest.raises(ks.KernelscopeError, match="No such file"):
        ks.load("absent.json")
    with open("huge.json", "wb") as file:
        file.truncate(storage.MAX_FILE_BYTES + 1)
    with pytest.raises(ks.KernelscopeError, match="limit of 256 MiB"):
        ks.load("huge.json")


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(SAVED.glob("*.json")), ids=lambda path: path.stem)
def test_files_of_each_format_version_open_whole_and_draw(path):
    result = ks.load(path)
    result.save("again.json")
    assert json.loads(Path("again.json").read_text()) == json.loads(path.read_text())
    figure = result.plot()
    assert len(figure.axes) >= max(1, len(result.parts))
    figure.draw_without_rendering()
    labels = [label.get_text() for axes in figure.axes for label in (*axes.get_xticklabels(), *axes.get_yticklabels())]
    assert not any("mathdefault" in label for label in labels)  # text is drawn as it is, so a formula would show raw


def test_every_type_of_result_has_a_saved_file():
    def types(result):
        return {result.investigation}.union(*map(types, result.parts))

    assert set(DRAWINGS) <= set().union(*(types(ks.load(path)) for path in SAVED.glob("*.json")))


@pytest.mark.parametrize(
    "text", ['assert load("r.json")["format"] == "kernelscope.result"', '{"format": "kernelscope.result", "mine": 1}']
)
def test_a_file_that_only_names_the_format_is_kept(result, text):
    Path("mine").write_text(text)
    with pytest.raises(ks.KernelscopeError, match="holds something else"):
        result.save("mine")
    assert Path("mine").read_text() == text


def test_two_results_with_one_key_are_two_findings(result):
    twins = [replace(result, findings=[finding("error")])] * 2
    assert len(combine(twins, investigation="n", subject="s", details={}).findings) == 2


def test_a_cause_and_what_bars_a_pass_are_saved(result):
    untested = [Untested("values", "why", essential=True)]
    replace(result, findings=[replace(finding("note"), cause="c")], untested=untested).save("r.json")
    loaded = ks.load("r.json")
    assert (loaded.findings[0].cause, loaded.untested, loaded.ok) == ("c", untested, False)
