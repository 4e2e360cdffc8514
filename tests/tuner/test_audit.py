import json
from contextlib import suppress
from pathlib import Path

import pytest

import kernelscope as ks
from kernelscope.examples.tuner_trace.searches import old_search
from kernelscope.results.probe import Probe
from kernelscope.tuner import Recorder
from support import HOSTILE, kinds

REPORTED = [(1024, False), (64, True), (256, False), (128, True), (256, False)]


def block(name, probes, pick):
    lines = [f"Chunk size {size} is {'' if fitted else 'not '}viable for {name}" for size, fitted in probes]
    return [f"Tuning chunk size for {name} between 4 and 1024", *lines, f"Selected chunk size {pick} for {name}"]


LINES = block("Stack", REPORTED, 128) + block("Stack2", [(1024, False), (64, True), (256, True), (512, False)], 256)


@pytest.mark.parametrize(
    ("probes", "pick", "found"),
    [
        (REPORTED, 128, ["repeated_probe"]),
        (REPORTED[:4], 128, []),
        ([(64, False), (128, False), (32, True), (16, True)], 32, ["implied_probe"]),
        ([(64, False), (2, False)], 1, ["untested_pick"]),
        ([(64, False), (16, True)], 32, ["untested_pick"]),
        ([(64, False), (16, True)], 64, ["untested_pick"]),
        ([(64, True)], 32, []),
        ([(64, False), (128, True)], 128, []),
        ([Probe(8, "fits"), Probe(8, "fits", "time"), Probe(4, "fits", "memory")], 8, []),
        ([Probe(8, "fits", "memory", full=False)], 8, ["untested_pick"]),
    ],
)
def test_each_fault_is_found_and_no_other(probes, pick, found):
    assert kinds(ks.audit_search(probes, pick=pick)) == found


def test_what_cannot_be_judged_is_untested():
    assert not ks.audit_search([]).ok
    assert [item.what for item in ks.audit_search([(8, True)]).untested] == ["the pick of the search"]
    cut = ks.audit_search("Chunk size 256 is not viable for f\nSelected chunk size 128 for f")
    assert not cut.findings
    assert "start of the search is missing" in cut.untested[0].reason


def test_a_recorder_sees_somebody_elses_search():
    def step(data, batch_size):
        if batch_size > 128:
            raise MemoryError

    def fits(size):
        with suppress(MemoryError):
            return recorder("data", size) is None
        return False

    recorder = Recorder(step, "batch_size")
    result = ks.audit_search(recorder, pick=old_search(fits, 1024))
    assert [(probe.size, probe.fitted) for probe in result.trace] == REPORTED
    assert [finding.key for finding in result.findings] == ["repeated_probe:step"]
    assert [(probe.low, probe.high) for probe in result.trace][1:4] == [(64, 1024), (64, 256), (128, 256)]


@pytest.mark.parametrize(
    "written",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n".join(LINES),
        "\n".join(LINES).upper(),
        "\n".join(f"2026-05-04 10:11:12,345 INFO [x.py:9] {line}  \nloss 0.3, chunk 7" for line in LINES),
        "\n".join(f"\x1b[32m{line}\x1b[0m".replace(" ", "\u00a0 ").replace("1024", "1,024") for line in LINES),
        "\n".join(json.dumps({"message": line, "level": "info"}) for line in LINES),
        "\n".join(line for pair in zip(LINES[:7], [*LINES[7:], ""], strict=True) for line in pair),
    ],
    ids=["plain", "windows", "upper", "timestamps", "pasted", "json", "interleaved"],
)
def test_a_log_reads_the_same_however_it_was_written(written):
    Path("a.log").write_bytes(written.encode())
    for given in (written, Path("a.log"), "a.log", written.splitlines(keepends=True)):
        result = ks.audit_search(given)
        assert [(f.key.lower(), f.data) for f in result.findings] == [("repeated_probe:stack", {"sizes": [256]})]
        assert [search["chunk_size"] for search in result.details["searches"]] == [128, 256]
        assert (len(result.rows), result.untested) == (9, [])


def test_blocks_and_ranks_with_one_name_are_separate_searches():
    clean = block("f", REPORTED[:4], 128)
    for lines in (clean * 3, clean[:-1] + clean, [f"[rank{rank}]: {line}" for line in clean for rank in (0, 1)]):
        assert not ks.audit_search(lines).findings


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("missing.log", "No search was found"),
        (Path("missing.log"), "No such file"),
        ("x\nChunk size 2.5 is viable for f", "Line 2 of the log is cut off or garbled"),
        ("Chunk size 0 is viable for f", "size on line 1"),
        (" ".join(LINES), "several messages"),
        ([line for line in LINES for _ in range(2)], "overlapping searches"),
        pytest.param("x" * (16 * 2**20 + 1), "over the limit", id="large"),
        ([(1, True)] * 100_001, "more than the limit"),
        ([(8, "False")], "Each is \\(size, fitted\\)"),
        ([8, 16], "Each is \\(size, fitted\\)"),
        (None, "takes a list"),
    ],
)
def test_bad_input_names_its_cause(given, cause):
    with pytest.raises(ks.KernelscopeError, match=cause):
        ks.audit_search(given)


def test_a_name_from_a_log_stays_text():
    page = ks.audit_search(block(HOSTILE + "\udce9", REPORTED, 128) * 5)._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
