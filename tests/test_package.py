import doctest
import re
import subprocess
import sys
import tomllib
import zipfile

import pytest
import yaml

import kernelscope as ks
from support import ROOT, python


def test_measuring_and_saving_need_neither_jupyter_nor_matplotlib_nor_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    done = python("""
import sys
for name in ("IPython", "ipywidgets", "matplotlib", "papermill", "nbformat"):
    sys.modules[name] = None
import torch, kernelscope as ks
ks.scan_threads(lambda size=4: (torch.relu, (torch.ones(size),)), [4]).save("scan.json")
print(ks.load("scan.json").investigation)
""")
    assert done.stdout == "scan_threads\n", done.stderr


def test_the_wheel_carries_notebooks_kernel_sources_and_templates(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    carried = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    sources = [path for path in (ROOT / "lib").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {str(path.relative_to(ROOT / "lib")) for path in sources} <= carried
    assert {"kernelscope/notebooks/grain_size.ipynb", "kernelscope/kernels/batched_matmul.cpp"} <= carried


def test_the_conda_environment_has_every_dependency():
    conda = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    have = {str(line).replace("-base", "").replace("_", "-") for line in conda}
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [line for line in needed if line not in have] == ["torch>=2.0,<3"]


def test_the_public_names_are_those_that_the_docs_list():
    listed = set(re.findall(r"^### `ks\.([\w.]+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
    assert listed == {*ks.__all__, *(f"kernels.{name}" for name in ks.kernels.__all__)} - {"kernels"}
    assert all(getattr(ks, name) for name in ks.__all__)


@pytest.mark.parametrize(
    "function",
    [
        ks.compare,
        ks.scan_threads,
        ks.scan_sizes,
        ks.write_report,
        ks.check_layouts,
        ks.explain_strides,
        ks.kernels.baddbmm,
        ks.kernels.resize_bilinear,
    ],
)
def test_docstring_examples_run(function):
    outcome = doctest.testmod(sys.modules[function.__module__])
    assert outcome.attempted
    assert not outcome.failed


def test_the_readme_example_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    done = python(example)
    assert done.returncode == 0, done.stderr
    assert "pooling" in (tmp_path / "pooling.html").read_text()
