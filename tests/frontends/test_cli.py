import contextlib
import errno
import html
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from papermill.clientwrap import PapermillNotebookClient

import kernelscope as ks
from support import HOSTILE, eventually, is_gone, kernelscope, pid_in, write_notebook


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["grainsize"], "Did you mean 'grain_size'"),
        (["ops.py:case"], "--target ops.py:case"),
        (["absent/x.ipynb"], "No such file"),
        (["-p", "size", "4"], "Did you mean 'sizes'"),
        (["-p", "sizes", "1,two"], "not 'two'"),
        (["-p", "sizes", ",".join(["1"] * 201)], "limit of 200"),
        (["-p", "max_memory", "1.5", "GB"], "in quotes"),
        (["-f", "absent.yaml"], "No such file"),
        (["--target", "absent.py:case"], "does not exist"),
        (["--target", "ops.py:case"], "No module named 'nonesuch' (ops.py, line 1)"),
        (["-p", "save_to", "r.json"], "several notebooks"),
        (["grain_size", "-p", "save_to", "ops.py"], "holds something else"),
        (["--out", "."], "holds 'ops.py'"),
        (["--out", "ops.py"], "Cannot write a run"),
    ],
)
def test_a_wrong_call_gets_one_line_and_leaves_nothing(arguments, words):
    Path("ops.py").write_text("import nonesuch")
    done = kernelscope("report", *arguments)
    assert done.exit_code == 2
    assert words in done.stderr
    assert len(done.output.splitlines()) == 1
    assert os.listdir() == ["ops.py"]


@pytest.mark.slow
def test_failing_hanging_and_dying_notebooks_get_pages_and_the_others_still_run():
    causes = {
        "fails": (f"raise ValueError({HOSTILE!r})", f"ValueError: {HOSTILE}"),
        "exits": ("raise SystemExit(0)", "SystemExit"),
        "hangs": ("while True: pass", "still running after 5 s"),
        "dies": ("import ctypes; ctypes.string_at(0)", "kernel died"),
    }
    paths = [write_notebook(f"{name}.ipynb", "x = 1", source, "y = 2") for name, (source, _) in causes.items()]
    done = kernelscope("report", *paths, write_notebook("fine.ipynb", "print('all <well>')"), "--timeout", "5")
    assert done.exit_code == 1
    index = Path("reports/latest/index.html").read_text()
    for name, (source, cause) in causes.items():
        page = Path(f"reports/latest/{name}.html").read_text()
        assert "<script" not in page + index
        assert all(words in html.unescape(page) for words in ("Cell 2, under “A step”", source, cause))
        assert cause in html.unescape(index)
        assert not ks.load(f"reports/latest/{name}.json").ok
    assert index.partition("<h2")[0].count("did not finish</span>") == 4
    assert len(re.findall(r'<a href="\w+\.html"><b>', index)) == 5
    assert "all &lt;well&gt;" in Path("reports/latest/fine.html").read_text()


def test_parameters_reach_this_interpreter_in_order_of_precedence(monkeypatch, tmp_path):
    Path("jupyter/kernels/python3").mkdir(parents=True)
    Path("jupyter/kernels/python3/kernel.json").write_text('{"argv": ["false"], "language": "python"}')
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    source = "import json, sys; json.dump([a, b, c, sys.prefix], open('seen', 'w'))"
    notebook = write_notebook("my {n} é.ipynb", source, parameters="a = 0\nb: int = 0\nc = ''")
    Path("p.yaml").write_text("a: 1\nb: true")
    done = kernelscope("report", notebook, "-f", "p.yaml", "-p", "a", "[2]", "-p", "c", HOSTILE, "--out", "o {x} $é")
    assert done.exit_code == 0, done.output
    assert json.loads(Path("seen").read_text()) == [[2], True, HOSTILE, sys.prefix]
    assert set(os.listdir("o {x} $é")) == {"index.html", *(f"my {{n}} é.{kind}" for kind in ("html", "ipynb", "json"))}


@pytest.mark.slow
def test_a_cell_that_is_meant_to_raise_is_no_failure_and_text_that_looks_like_a_number_stays_text():
    notebook = nbformat.read(
        write_notebook("n.ipynb", "1 / 0", "open('seen', 'w').write(v)", parameters="v = '2.6'"), 4
    )
    notebook.cells[2].metadata["tags"] = ["raises-exception"]
    nbformat.write(notebook, "n.ipynb")
    assert kernelscope("report", "n.ipynb", "-p", "v", "2.10").exit_code == 0
    assert Path("seen").read_text() == "2.10"


@pytest.mark.slow
@pytest.mark.parametrize("folder", [".", "it's {a} $é"])
def test_a_notebook_imports_what_lies_beside_it_but_not_in_place_of_the_standard_library(folder):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "beside.py").write_text("VALUE = 7")
    for name in ("random", "colorsys", "ipykernel_launcher", "zmq"):
        Path(folder, f"{name}.py").write_text("raise SystemExit")
    source = "import beside, colorsys, random; open('seen', 'w').write(str(beside.VALUE))"
    done = kernelscope("report", write_notebook(Path(folder, "mine.ipynb"), source))
    assert (done.exit_code, Path("seen").read_text()) == (0, "7")


def test_a_target_is_refused_for_a_notebook_that_would_report_on_its_own_example():
    done = kernelscope("report", "rewrite", "memory_format", "--target", "ops.py:case")
    assert (done.exit_code, "rewrite takes no target" in done.stderr) == (2, True)


@pytest.mark.slow
def test_no_page_passes_above_an_error_that_the_session_was_not_given():
    start = "import torch, kernelscope as ks\nrun, x = ks.Session('mine', globals()), torch.randn(3, 4)"
    passing, failing = (f"ks.check_layouts(lambda x: x.{op}(-1), (x,), timing=False)" for op in ("reshape", "view"))
    kernelscope("report", write_notebook("mine.ipynb", start, f"run.show({passing})", failing), "--out", "run")
    assert ks.load("run/mine.json").exit_status == 3


@pytest.mark.slow
def test_a_run_never_damages_an_earlier_one():
    first, second = write_notebook("first.ipynb", "1"), write_notebook("second.ipynb", "2")
    kernelscope("report", first)
    folder = Path("reports/latest").resolve()
    before = contents(folder)
    kernelscope("report", second)
    assert contents(folder) == before
    assert "second.html" in contents("reports/latest")

    assert kernelscope("report", second, "--out", str(folder)).exit_code == 0
    assert set(contents(folder)) == {"index.html", "second.html", "second.ipynb", "second.json"}
    assert [contents(kept) for kept in (folder / "earlier").iterdir()] == [before]

    (folder / "notes.html").write_text("mine")
    assert "notes.html" in kernelscope("report", second, "--out", str(folder)).stderr


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_leaves_no_kernel_and_no_folder(ending):
    notebook = write_notebook("n.ipynb", "import os, time; open('pid', 'w').write(str(os.getpid()))", "time.sleep(99)")
    with subprocess.Popen([Path(sys.executable).with_name("kernelscope"), "report", notebook]) as command:
        kernel = pid_in("pid")
        command.send_signal(ending)
        assert command.wait(60) == 130
    assert eventually(lambda: is_gone(kernel))
    assert not Path("reports").exists()


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["create_kernel_manager", "process_message", "set_widgets_metadata"])
def test_an_interrupt_ends_the_run_wherever_it_lands_in_papermill(moment, monkeypatch):
    usual = getattr(PapermillNotebookClient, moment)

    def interrupted(*arguments):
        with contextlib.suppress(KeyboardInterrupt):  # as a finalizer or an abandoned task would
            signal.raise_signal(signal.SIGTERM)
        return usual(*arguments)

    monkeypatch.setattr(PapermillNotebookClient, moment, interrupted)
    notebook = write_notebook("n.ipynb", "import time; time.sleep(1)", "open('finished', 'w').close()")
    assert kernelscope("report", notebook).exit_code == 130
    assert Path("finished").exists() == (moment == "set_widgets_metadata")
    assert not Path("reports").exists()


def test_lab_copies_the_notebooks_but_never_over_a_file(monkeypatch, tmp_path):
    started = []
    monkeypatch.setattr(os, "execve", lambda path, command, environment: started.append((command, environment)))
    kernelscope("lab", "my dir", "--no-browser")
    assert '"kernelscope"' in Path("my dir/grain_size.ipynb").read_text()
    Path("my dir/grain_size.ipynb").write_text("edited")
    kernelscope("lab", "my dir")
    assert Path("my dir/grain_size.ipynb").read_text() == "edited"
    command, environment = started[0]
    assert {"jupyterlab", "--no-browser", f"--ServerApp.root_dir={tmp_path / 'my dir'}"} <= set(command)
    assert environment["KERNELSCOPE_ROOT"] == str(tmp_path)


def test_a_full_disk_gets_one_line_and_leaves_nothing(monkeypatch):
    def no_space(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    notebook = write_notebook("n.ipynb", "1")
    monkeypatch.setattr("kernelscope.report.report.write_atomically", no_space)
    done = kernelscope("report", notebook)
    assert (done.exit_code, done.stderr.count("\n"), "No space left" in done.stderr) == (1, 1, True)
    assert not Path("reports").exists()
