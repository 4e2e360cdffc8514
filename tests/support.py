"""What several test files share."""

import itertools
import math
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import nbformat
import psutil
import torch
from click.testing import CliRunner

import kernelscope as ks
from kernelscope.engine.replay import Reproduced
from kernelscope.frontends.cli import main
from kernelscope.measure import race, timing
from kernelscope.results.finding import Untested

ROOT = Path(__file__).parents[1]
BASIC = ("layouts", "empty")  # the checks that every pass needs
HOSTILE = "<script>alert(1)</script> $\\bad{$ & {{ 7*7 }}"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


class FakeClock:
    """Time passes only when a fake function runs, with drift, jitter and the odd stall."""

    def __init__(self, seed=0, jitter=0.03):
        self.now, self.rng, self.jitter = 0.0, random.Random(seed), jitter

    def __call__(self):
        return self.now

    def spend(self, seconds):
        drift = 1 + 0.4 * math.sin(self.now * 20)
        stall = 0.004 if self.rng.random() < 0.01 else 0
        self.now += seconds * drift * self.rng.lognormvariate(0, self.jitter) + stall

    def function(self, seconds):
        return lambda *args: self.spend(seconds)


def fake_machine(monkeypatch, *, cores=2, control_scales=True, seed=0):
    """Sweeps then run on a fake clock, through real isolation. Cases spend their time with `clock.spend`."""
    clock = FakeClock(seed)

    def time_calls(call, args, calls, _):
        start = clock()
        for _ in range(calls):
            call(*args)
        return clock() - start

    def control():
        clock.spend(4e-4 * (1 if control_scales else torch.get_num_threads()))

    monkeypatch.setattr(timing, "_time_calls", time_calls)
    monkeypatch.setattr("kernelscope.measure.machine.usable_cores", lambda: cores)
    monkeypatch.setattr(race, "_control_call", lambda threads: control)
    monkeypatch.setattr(race, "run_rounds", partial(timing.run_rounds, clock=clock))
    return clock


def scrambles(x):
    """What a kernel reads when it takes a dense tensor for a contiguous one."""
    return x.permute(sorted(range(x.ndim), key=lambda dim: -x.stride(dim))).reshape(x.shape)


def errors(result):
    return [finding for finding in result.findings if finding.severity == "error"]


def kinds(result):
    return [finding.kind for finding in result.findings]


def fake_comparison(**seconds):
    clock = FakeClock()
    return ks.compare({name: clock.function(time) for name, time in seconds.items()}, clock=clock)


def hostile_result():
    finding = ks.Finding(kind=HOSTILE, severity="error", key="k", summary=HOSTILE, advice=HOSTILE, repro=HOSTILE)
    result = fake_comparison(**{HOSTILE: 1e-4, "名前": 2e-4})
    return replace(result, findings=[finding], untested=[Untested(HOSTILE, HOSTILE)], machine={HOSTILE: HOSTILE})


def write_notebook(path, *sources, parameters=None):
    cells = [nbformat.v4.new_markdown_cell("## A step")]
    if parameters:
        cells.append(nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}))
    cells += [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return str(path)


def command(name, *arguments):
    program = Path(sys.executable).with_name(name)
    return subprocess.run([program, *arguments], capture_output=True, text=True, timeout=400)


def kernelscope(*arguments):
    before = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP)}
    try:
        return CliRunner().invoke(main, arguments, catch_exceptions=False)
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200, **options)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pid_in(path):
    assert eventually(lambda: Path(path).exists() and Path(path).read_text())
    return int(Path(path).read_text())


def empty_headings(page):
    """Those that are followed at once by another of their rank or above, or by the page's end."""
    pairs = re.findall(r"<h(\d)[^>]*>([^<]*)</h\d>\s*(?=<h(\d)|</body)", page)
    return [text for rank, text, following in pairs if following <= rank]


def only_error(result):
    (finding,) = errors(result)
    return finding


def alarms(result):
    return [finding for finding in result.findings if finding.severity != "note"]


def run_script(finding):
    """As its reader would, in a Python of its own."""
    assert finding.script, finding.data["no_script"]
    assert len(finding.script.splitlines()) <= 40
    assert "kernelscope" not in finding.script
    return python(finding.script)


def pasted(result, **names):
    """The function that the result's code makes, given the user's own names."""
    exec(result.code, names)
    return names["planned"]


def peak_of(fn, *args, **kwargs):
    """By the profiler's own table of events, which kernelscope does not use."""
    with torch.profiler.profile(profile_memory=True) as profile:
        fn(*args, **kwargs)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(sizes), default=0)


def files_in(folder):
    """The content, permissions and time of change of all that is in it, by relative path."""
    found = {}
    for path in folder.rglob("*"):
        content = str(path.readlink()) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        found[str(path.relative_to(folder))] = content, path.lstat().st_mode, path.lstat().st_mtime_ns
    return found


def replayed(finding, fn, args, kwargs=None):
    """What its repro shows on this call: "ok", or the kind of fault."""
    try:
        exec(finding.repro, {"fn": fn, "args": args, "kwargs": kwargs or {}})
    except Reproduced as fault:
        return fault.status
    return "ok"


def parse_all(values):
    """A notebook's parameters, each as a Session reads it."""
    from kernelscope.report.parameters import PARSERS, Parameters, parse

    return Parameters(**{name: parse(name, values[name]) for name in PARSERS if name in values})
