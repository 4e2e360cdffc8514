"""Real JupyterLab, as `kernelscope lab` starts it, in headless Chromium."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from kernelscope.reporting import notebooks
from support import eventually

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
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


@pytest.mark.parametrize("name", notebooks.TOPICS)
def test_a_widget_changes_its_figure(lab, name):
    folder, server, browser = lab
    notebook = nbformat.read(folder / f"{name}.ipynb", 4)
    cell = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    cell.source += "\nquick, timing = True, False"
    nbformat.write(notebook, folder / f"{name}.ipynb")

    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.goto(f"{server['url']}doc/tree/{name}.ipynb?token={server['token']}")
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'", timeout=PATIENCE_MS
    )
    run_command(page, "notebook:run-all-cells")
    errors = page.locator("[data-mime-type='application/vnd.jupyter.stderr']")
    verdict = page.locator(".jp-CodeCell").last.locator(".card")
    expect(verdict.or_(errors).first).to_be_attached(timeout=PATIENCE_MS)
    assert errors.all_inner_texts() == []

    explorer = page.locator(".widget-vbox", has=page.locator("img")).first
    before = explorer.locator("img").get_attribute("src")
    if explorer.locator(".noUi-handle").count():
        explorer.locator(".noUi-handle").first.press("ArrowRight")
    elif name == "memory_format":  # torch refuses some chains of views, and those have no figure
        explorer.locator("select").last.select_option(".mT")
    else:
        choice = explorer.locator("select").last
        choice.select_option(index=choice.evaluate("select => (select.selectedIndex + 1) % select.length"))
    expect(explorer.locator("img")).not_to_have_attribute("src", before, timeout=PATIENCE_MS)
    expect(explorer.locator("img")).to_be_visible(timeout=PATIENCE_MS)
    page.screenshot(path="lab.png")
    page.evaluate("window.jupyterapp.serviceManager.sessions.shutdownAll()")
    page.close()
