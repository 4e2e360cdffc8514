import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernelscope as ks
from kernelscope import quantities as q


@pytest.mark.parametrize(
    "typed",
    [
        "1,2,4",
        "[1, 2, 4]",
        " 1 2  4 ",
        "(1;2;4)",
        "1,2,4,",
        '["1", "2", "4"]',
        [1, "2", 4.0],
        numpy.array([1, 2, 4]),
        torch.tensor([1, 2, 4]),
    ],
)
def test_lists_are_read_however_they_are_typed(typed):
    assert q.parse_counts(typed, "sizes") == [1, 2, 4]


@pytest.mark.parametrize(("typed", "value"), [("1e6", 10**6), (1e6, 10**6), ("1_000", 1000), ("2.5E3", 2500), (7, 7)])
def test_one_number_is_a_list_of_one(typed, value):
    assert q.parse_counts(typed, "sizes") == [value]


@pytest.mark.parametrize("typed", ["1,024", "0", "-3", "1.5", "nan", "inf", "many", True, "", [[1]], "1e999999"])
def test_what_is_not_a_count_is_refused_by_name(typed):
    with pytest.raises(ks.KernelscopeError, match="sizes"):
        q.parse_counts(typed, "sizes")


def test_an_enormous_sweep_is_refused_without_being_listed():
    with pytest.raises(ks.KernelscopeError, match="limit of 200"):
        q.parse_counts(range(1, 10**15), "sizes")


@pytest.mark.parametrize(
    ("typed", "size"),
    [("300MiB", 314_572_800), ("1.5 GB", 1_500_000_000), ("2gib", 2**31), ("1e9", 10**9), ("1_000", 1000), (64, 64)],
)
def test_byte_sizes(typed, size):
    assert q.parse_bytes(typed, "budget") == size


@pytest.mark.parametrize("typed", ["1.5", "1,5 GB", "300 MiBs and more", "-1GB", "GB", 0, True, "1e999"])
def test_unclear_byte_sizes_are_refused(typed):
    with pytest.raises(ks.KernelscopeError, match="300MiB"):
        q.parse_bytes(typed, "budget")


@pytest.mark.parametrize(("typed", "seconds"), [("30", 30), ("2 min", 120), ("500ms", 0.5), ("1e1s", 10), (1e-3, 1e-3)])
def test_times(typed, seconds):
    assert q.parse_seconds(typed, "max_seconds") == seconds


@given(st.text("0123456789e_.,-+ []()gibmksn", max_size=12) | st.text(max_size=8))
def test_any_text_gives_a_value_or_our_own_error(text):
    for parse in (q.parse_counts, q.parse_bytes, q.parse_seconds):
        try:
            value = parse(text, "x")
        except ks.KernelscopeError:
            continue
        assert min(numpy.atleast_1d(value)) > 0


def test_formats():
    assert [q.format_seconds(s) for s in (2.5e-9, 9.996e-4, 0.0123, 1500)] == ["2.5 ns", "1 ms", "12.3 ms", "1500 s"]
    assert q.format_bytes(3 * 2**29) == "1.5 GiB"
    assert q.format_sizes([2, 4, 2048], [1, 2, 4, 8, 2048]) == "sizes 2 to 4 and 2,048"
