import doctest
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import import_module

import pytest
import torch
import yaml

import kernelscope as ks
from support import ROOT, python

LIB = ROOT / "lib"


@pytest.mark.slow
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
    assert {
        "kernelscope/notebooks/grain_size.ipynb",
        "kernelscope/kernels/batched_matmul/batched_matmul.cpp",
    } <= carried


def test_the_conda_environment_has_every_dependency():
    conda = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    have = {str(line).removeprefix("python-").replace("-base", "").replace("_", "-") for line in conda}
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [line for line in needed if line not in have] == ["torch>=2.0,<3"]


@pytest.mark.slow
@pytest.mark.parametrize("path", [p for p in sorted(LIB.rglob("*.py")) if ">>>" in p.read_text()], ids=lambda p: p.stem)
def test_docstring_examples_run(path):
    name = ".".join(path.relative_to(LIB).with_suffix("").parts).removesuffix(".__init__")
    outcome = doctest.testmod(import_module(name))
    assert outcome.attempted
    assert not outcome.failed


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_nothing_installs_the_project_by_its_name():
    texts = [*PAGES, *LIB.rglob("*.py"), *(ROOT / "notebooks").glob("*.ipynb"), *(ROOT / "benchmarks").glob("*.py")]
    by_name = re.compile(r"install\W+kernelscope\b|kernelscope\[", re.IGNORECASE)
    assert [path.name for path in texts if by_name.search(path.read_text())] == []


def test_no_extra_for_users_pins_what_torch_pins():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    lines = [line for name, extra in extras.items() if name != "dev" for line in extra]
    assert [line for line in lines if line.startswith(("torch", "triton", "nvidia"))] == ["triton"]


@pytest.mark.parametrize("name", ["check", "check_empty", "check_layouts", "investigate", "trace_model", "tune_chunks"])
def test_on_an_old_torch_a_function_names_the_version_that_it_needs(name, monkeypatch):
    monkeypatch.setattr("torch.__version__", "2.0.1+cu117")
    with pytest.raises(ks.KernelscopeError, match=r"needs torch 2\.3 or later, and this is 2\.0\.1"):
        getattr(ks, name)(lambda x, chunk_size=1: x, (torch.ones(3),))
