"""Whatever is typed or saved is read, or refused with one of our own messages."""

from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelscope as ks
from kernelscope.errors import UsageError
from kernelscope.report import parameters

PIECES = [
    *"0123456789_.,-+e[](){}'\"#&*!|>?%: \t\n",
    "\r\n",
    "\ufeff",
    "\0",
    "²",
    "٣",
    "1e999",
    "9" * 5000,
    "nan",
    "inf",
]
WORDS = ["MiB", "GB", "min", "true", "null", "sizes: ", "shape", "x", "!!python/name:", "2026-13-45", "<<", "---", "~"]
LOG = [
    "Tuning chunk size for {} between {} and {}",
    "Chunk size {} is viable for {}",
    "Chunk size {} is not viable for {}",
    "Selected chunk size {} for {}",
    "[rank{}] {}",
]

texts = st.lists(st.sampled_from(PIECES + WORDS) | st.text(max_size=2), max_size=7).map("".join)
values = st.recursive(texts | st.floats() | st.integers() | st.booleans() | st.none(), st.lists, max_leaves=4)
fields = texts | st.sampled_from(["a", "0", "4", "64"])
lines = st.builds(str.format, st.sampled_from(LOG), fields, fields, fields)


@pytest.mark.slow
@settings(max_examples=1500)
@given(st.sampled_from(list(parameters.PARSERS)), values)
def test_a_parameter(name, value):
    with suppress(ks.KernelscopeError):
        parsed = parameters.parse(name, value)
        assert parameters.parse(name, parsed) == parsed  # the notebook reads it a second time


@pytest.mark.slow
@settings(max_examples=1000)
@given(st.sampled_from(["p.yaml", "p.json"]), texts.map(str.encode) | st.binary(max_size=12))
def test_a_parameter_file(name, content):
    Path(name).write_bytes(content)
    with suppress(ks.KernelscopeError):
        assert isinstance(parameters.read_file(Path(name)), dict)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(lines, max_size=6))
def test_a_garbled_log_is_refused_or_gives_only_probes_that_it_holds(log):
    text = "\n".join(log)
    with suppress(UsageError):
        assert len(ks.audit_search(text).rows) == text.count("viable for")


@given(st.lists(st.tuples(st.integers(1, 4096), st.booleans(), texts), min_size=1, max_size=6))
def test_a_log_gives_its_probes_whatever_stands_between_its_lines(probes):
    log = ["Tuning chunk size for f between 1 and 4096"]
    for size, fitted, other_line in probes:
        log += [other_line, f"Chunk size {size} is {'viable' if fitted else 'not viable'} for f"]
    read = [(row["size"], row["outcome"] == "fits") for row in ks.audit_search("\n".join(log)).rows]
    assert read == [(size, fitted) for size, fitted, _ in probes]
