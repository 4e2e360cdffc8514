"""Real JupyterLab, as `kernelscope lab` starts it, in headless Chromium."""

import json
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from kernelscope.report import notebooks
from support import CHROMIUM, eventually

PATIENCE_MS = 240_000

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

OPTIONS = [
    "--no-browser",
    "--ServerApp.ip=127.0.0.1",
    "--LabApp.expose_app_in_browser=True",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},  # or cells out of view are not in the page
    "apputils-extension/notification": {"fetchNews": "false"},
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    home = tmp_path_factory.mktemp("lab")
    for name, values in SETTINGS.items():
        file = home / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    environment = {**os.environ, "JUPYTER_CONFIG_DIR": str(home / "config"), "JUPYTER_RUNTIME_DIR": str(home / "run")}
    command = [Path(sys.executable).with_name("kernelscope"), "lab", "notebooks", *OPTIONS]
    with subprocess.Popen(command, cwd=home, env=environment) as server, sync_playwright() as playwright:
        try:
            info = home / f"run/jpserver-{server.pid}.json"
            assert eventually(lambda: info.with_name(f"{info.stem}-open.html").exists())
            browser = playwright.chromium.launch(executable_path=CHROMIUM)
            yield home / "notebooks", json.loads(info.read_text()), browser
        finally:
            server.terminate()


def run_command(page, name):
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)


def rewrite(cell, source):
    cell.locator(".cm-content").click()
    cell.page.keyboard.press("Control+a")
    cell.page.keyboard.insert_text(source)


def run_again(page, text, source=None):
    """The one cell that holds this text, with a new source if there is one."""
    cell = page.locator(".jp-CodeCell", has=page.locator(".cm-content", has_text=text)).first
    rewrite(cell, source) if source else cell.locator(".cm-content").click()
    run_command(page, "notebook:run-cell")
    return cell


def opened(lab, name, settings="quick, timing = True, False", own_cell=None):
    """The notebook after Run All, with its example replaced in the browser as a reader would."""
    folder, server, browser = lab
    notebook = nbformat.read(notebooks.packaged()[name], 4)
    tags = [cell.metadata.get("tags", []) if cell.cell_type == "code" else [] for cell in notebook.cells]
    notebook.cells[tags.index(["parameters"])].source += f"\n{settings}"
    if name in notebooks.TOPICS:  # the stories are slow, and the reports' tests run them
        headings = [index for index, cell in enumerate(notebook.cells) if cell.source.startswith("## ")]
        lesson_ends = next(b for a, b in pairwise(headings) if notebook.cells[a].source.startswith("## Try it"))
        del notebook.cells[lesson_ends : headings[-1]]
    if name == "same_answer":  # its last lesson compiles
        del notebook.cells[-7:-2]
    nbformat.write(notebook, folder / f"{name}.ipynb")
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.goto(f"{server['url']}doc/tree/{name}.ipynb?token={server['token']}")
    wait_until_idle(page)
    if own_cell:
        rewrite(page.locator(".jp-Cell").nth(tags.index(["example"])), own_cell)
    run_command(page, "notebook:run-all-cells")
    errors = page.locator("[data-mime-type='application/vnd.jupyter.stderr']")
    last_prompt = page.locator(".jp-CodeCell .jp-InputPrompt").last.filter(has_text=re.compile(r"\d"))
    expect(last_prompt.or_(errors).first).to_be_attached(timeout=PATIENCE_MS)
    assert errors.all_inner_texts() == []
    return page


def wait_until_idle(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'", timeout=PATIENCE_MS
    )


def widget(page, number=0):
    return page.locator(".widget-vbox").nth(number)


def shows(locator, text):
    expect(locator).to_contain_text(text, timeout=PATIENCE_MS)


def verdict(page):
    return page.locator(".jp-CodeCell").last


@pytest.fixture(autouse=True)
def _closed_afterwards(lab):
    yield
    for page in (page for context in lab[2].contexts for page in context.pages):
        page.screenshot(path="lab.png")
        page.evaluate("window.jupyterapp.serviceManager.sessions.shutdownAll()")
        page.close()


OWN_MODEL = """import torch
def flat(picture):
    return picture.view(-1)
fn, args, kwargs = flat, (torch.randn(3, 4),), {}"""


@pytest.mark.slow
def test_the_lab_opens_on_a_notebook_that_goes_from_a_finding_to_a_page(lab):
    folder, server, browser = lab
    first = browser.new_page()
    first.goto(f"{server['url']}?token={server['token']}")
    shows(first.locator(".jp-Notebook h1"), "Start here")
    page = opened(lab, "start_here", "max_seconds = 30", OWN_MODEL)
    again = page.locator(".jp-CodeCell", has_text="%ks check")
    shows(again, re.compile(r"CAUTION.*line 3: return picture.view\(-1\)"))
    sent = (folder / "my_report.html").read_text()
    assert ("picture.view" in sent, "softmax" in sent) == (True, False)
    run_again(page, "def flat", OWN_MODEL.replace("view", "reshape"))
    run_again(page, "%ks check")
    shows(again, "Correct in")


# Sleeping takes the same time on a busy machine.
STEPPED = """import time
def stepped(size=16):
    return time.sleep, (0.001 if size < 23 else 0.01,)
case = stepped"""


@pytest.mark.slow
def test_grain_size_follows_a_case_from_a_cell(lab):
    page = opened(lab, "grain_size", "quick, max_seconds = True, 6", STEPPED)
    shows(verdict(page), "stepped at size=23 is")
    shows(widget(page), "Threads · stepped")
    before = widget(page).locator("img").get_attribute("src")
    widget(page).locator(".noUi-handle").press("ArrowRight")
    expect(widget(page).locator("img")).not_to_have_attribute("src", before, timeout=PATIENCE_MS)
    shows(widget(page).locator(".widget-readout"), "32")
    run_again(page, "save_to = ", "sizes = '24, 28'")
    shows(run_again(page, "ks.scan_sizes(case"), "within sizes 24 to 28")


FLATTENED = """import os, time, torch
def flattened(picture):
    if os.path.exists("slow"):
        time.sleep(1000)
    return picture.view(-1)
target = torch.randn(3, 4)
fn, args, kwargs = flattened, (target,), {}"""


@pytest.mark.slow
def test_memory_format_follows_a_function_and_its_widget_survives_an_interrupt_and_a_reload(lab):
    page = opened(lab, "memory_format", own_cell=FLATTENED)
    shows(verdict(page), "cell 4, line 5: return picture.view(-1)")
    assert "batch_norm's backward pass (cell" not in verdict(page).inner_text()
    control = widget(page).get_by_label("picture")
    control.select_option("transposed")
    shows(widget(page), "flattened raises with picture transposed")

    (slow := lab[0] / "slow").touch()
    place = control.bounding_box(), widget(page).bounding_box()
    control.select_option("offset")
    shows(widget(page), "Measuring…")
    assert (control.bounding_box(), widget(page).bounding_box()) == place
    control.select_option("stepped")  # it waits in the queue, and Stop drops it too
    run_command(page, "notebook:interrupt-kernel")
    shows(widget(page), "Interrupted")
    page.wait_for_timeout(1000)
    shows(widget(page), "Interrupted")
    slow.unlink()

    page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    wait_until_idle(page)
    widget(page).get_by_label("picture").select_option("unaligned", timeout=PATIENCE_MS)
    shows(widget(page), "It agrees with contiguous tensors. It is")
    assert "model not found" not in page.inner_text("body")


CENTRED = """import torch
def centred(x, chunk_size):
    return torch.cat([part - part.mean(0) for part in x.split(chunk_size)])
fn, args, kwargs = centred, (torch.randn(256, 64),), {}"""


@pytest.mark.slow
def test_tuner_trace_follows_a_function_from_a_cell(lab):
    page = opened(lab, "tuner_trace", own_cell=CENTRED)
    shows(verdict(page).locator(".finding.error"), "Between chunk sizes")
    shows(verdict(page), "centred")
    widget(page).locator(".noUi-handle").press("ArrowRight")
    shows(widget(page), re.compile("centred.*Probe 2 of", re.DOTALL))
    widget(page, 1).locator(".noUi-handle").press("Home")
    shows(widget(page, 1), re.compile("centred.*No chunk size fits", re.DOTALL))
    widget(page, 2).locator(".noUi-handle").press("Home")
    shows(widget(page, 2), re.compile("centred.*: none. There is no pick", re.DOTALL))


DOZING = """import time, torch
def dozing(picture):
    time.sleep(0.02 if picture.is_contiguous() else 0.002)
    return torch.nn.functional.max_pool2d(picture, 2)
fn, args, kwargs = dozing, (torch.randn(2, 8, 16, 16),), {}"""


@pytest.mark.slow
def test_speed_up_follows_a_function_from_a_cell(lab):
    page = opened(lab, "speed_up", own_cell=DOZING)
    shows(verdict(page), re.compile("dozing.*channels_last", re.DOTALL))
    shows(widget(page), re.compile("dozing.*Step 1 of", re.DOTALL))
    widget(page).locator(".noUi-handle").press("End")
    shows(widget(page), "The last race confirmed channels_last")


HIGHEST = """import torch
def highest(scores):
    return scores.amax(0)
fn, args, kwargs = highest, (torch.randn(3, 4),), {}"""


@pytest.mark.slow
def test_empty_tensors_follows_a_function_from_a_cell(lab):
    page = opened(lab, "empty_tensors", own_cell=HIGHEST)
    shows(verdict(page).locator(".finding"), "scores.amax(0)")
    widget(page).locator(".noUi-handle").press("ArrowRight")
    shows(widget(page), "With scores (1, 4): output has shape (4,).")


NAPS = """import time
def nap(): time.sleep(0.004)
def doze(cap): time.sleep(0.004)
foreground, background = nap, doze"""


@pytest.mark.slow
def test_overlap_follows_a_pair_from_a_cell(lab):
    page = opened(lab, "overlap", "quick, max_seconds = True, 0.5", NAPS)
    shows(verdict(page), "doze beside nap")
    widget(page).locator("select").select_option("4")
    shows(widget(page), re.compile("doze beside nap.*cap 4", re.DOTALL))


def edit(page, old, new):
    """Change some words of the cell that has them, and run it."""
    cell = page.locator(".jp-CodeCell", has=page.locator(".cm-content", has_text=old)).first
    cell.scroll_into_view_if_needed()
    run_again(page, old, "\n".join(cell.locator(".cm-line").all_text_contents()).replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "before", "after"),
    [
        ("rewrite", "carried[-width:]", "carried[:width]", "no multiple of 32", "Correct in"),
        ("training", "ids.split(2), labels.split(2)", "[ids], [labels]", "A mean of means", "Correct in"),
        ("sequence", "0 if past is None else past.shape[1]", "seen", "first at position 17", "Correct in"),
        ("same_answer", "cross(up, ahead)", "cross(up, ahead, -1)", "Samples affect each other", "normal_of: Correct"),
        ("fit_memory", "randn(2, 2048, 64)", "randn(2, 1024, 64)", "The peak is 18 MiB", "The peak is 9 MiB"),
    ],
)
def test_the_verdict_withdraws_what_an_edit_outdates_and_then_follows_it(lab, name, old, new, before, after):
    page = opened(lab, name, "max_seconds = 60")
    shows(verdict(page), before)
    edit(page, old, new)
    shows(run_again(page, "run.verdict"), "was edited afterwards")
    assert before not in verdict(page).inner_text()
    page.locator(".cm-content", has_text=new).first.click()
    run_command(page, "notebook:run-all-below")
    shows(verdict(page), after)
    assert "was edited afterwards" not in verdict(page).inner_text()
