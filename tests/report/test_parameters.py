from pathlib import Path

import pytest

import kernelscope as ks
from kernelscope.report import parameters
from kernelscope.report.parameters import Parameters
from support import parse_all

EXPECTED = Parameters(sizes=[10, 1000, 10**6], shape=(2, 3, 4), max_memory=1_500_000_000, quick=True)

YAML = "# mine\nsizes: 010, 1_000, 1e6\n\nshape: [2, 3, 4]\nmax_memory: 1.5 GB\nquick: true\ntarget:\n"
LOOSE = "Sizes:\n  - 10\n  - 1_000\n  - 1e6\nSHAPE: 2x3x4\nmax-memory: 1.5gb\nQuick: Yes\nthreads: null\n"
JSON = '{\n\t"sizes": [10, "1_000", 1e6], "shape": "2,3,4",\n\t"max_memory": 1.5e9, "quick": true, "target": null}'


@pytest.mark.parametrize(("name", "text"), [("p.yaml", YAML), ("p.yml", LOOSE), ("p.JSON", JSON)])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_are_read_as_people_save_them(name, text, encoding, newline):
    Path(name).write_bytes(text.replace("\n", newline).encode(encoding))
    values = {parameters.spelling(key): value for key, value in parameters.read_file(Path(name)).items()}
    assert parse_all(values) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.yaml", "sizes: 1\nSizes: 2", "'sizes' is given twice"),
        ("p.json", '{"a": 1, "a": 2}', "'a' is given twice"),
        ("p.yaml", "sizes=1,2", "name: value"),
        ("p.yaml", "sizes: [1, 2\nquick: true", "line 2"),
        ("p.yaml", "a: &a [1]\nb: [*a, *a]", "aliases"),
        pytest.param("p.yaml", "#" * 70_000, "limit of 64 KiB", id="large"),
    ],
)
def test_an_unclear_file_names_the_cause(name, text, words):
    Path(name).write_text(text)
    with pytest.raises(ks.KernelscopeError, match=words):
        parameters.read_file(Path(name))


@pytest.mark.parametrize(
    ("name", "value"), [("quick", "maybe"), ("shape", "2,3"), ("shape", 500), ("threads", 1), ("target", 3)]
)
def test_a_bad_value_names_its_parameter(name, value):
    with pytest.raises(ks.KernelscopeError, match=name):
        parameters.parse(name, value)


def test_false_is_false_as_text_too():
    assert [parameters.parse("quick", text) for text in ("false", "False", "0", "no", 0)] == [False] * 5
