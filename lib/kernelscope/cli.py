"""The `kernelscope` command. Heavy imports wait until the call is known to be right."""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kernelscope.errors import KernelscopeError, UsageError
from kernelscope.measure.targets import ROOT_VARIABLE
from kernelscope.quantities import parse_seconds
from kernelscope.reporting import notebooks, parameters

if TYPE_CHECKING:
    from kernelscope.reporting.report import NotebookRun

FAILED, WRONG_CALL, INTERRUPTED = 1, 2, 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KernelscopeError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(WRONG_CALL if isinstance(error, UsageError) else FAILED)
        except click.NoSuchOption as error:
            if (name := parameters.spelling(error.option_name.lstrip("-"))) in parameters.PARSERS:
                raise click.UsageError(f"{name} is a notebook parameter. Write -p {name} VALUE.") from None
            raise
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kernelscope")
def main() -> None:
    """Find where PyTorch code is wrong or slow for reasons that its source does not show."""


def _announce(run: "NotebookRun") -> None:
    if run.failure:
        click.echo(f"{run.name} did not finish. {run.failure}", err=True)
        return
    untested = f" {len(run.result.untested)} left untested." if run.result.untested else ""
    click.echo(f"{run.name}: {run.result.summary}{untested}")
    for finding in run.result.findings:
        click.echo(f"  {finding}")
    for item in () if run.result.findings else run.result.untested:
        click.echo(f"  untested: {item}")


@main.command()
@click.argument("names", nargs=-1, metavar="[NOTEBOOK]...")
@click.option("--target", metavar="FILE.py:CASE", help="Study your own case in place of the built-in subject.")
@click.option("-p", "--parameter", "pairs", nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter.")
@click.option("-f", "--file", "files", multiple=True, type=Path, metavar="FILE", help="Parameters in YAML or JSON.")
@click.option("--out", type=Path, metavar="DIR", help="Write here, and not to a dated folder under reports/.")
@click.option("--quick", is_flag=True, help="Measure less, and leave more untested.")
@click.option("--timeout", default="600", show_default=True, metavar="SECONDS", help="The longest one cell may run.")
def report(
    names: tuple[str, ...],
    target: str | None,
    pairs: tuple[tuple[str, str], ...],
    files: tuple[Path, ...],
    out: Path | None,
    quick: bool,
    timeout: str,
) -> None:
    """Run notebooks and write a report to share.

    NOTEBOOK is a packaged notebook's name or the path of an .ipynb file. The default is every topic notebook.
    """
    os.environ.pop(ROOT_VARIABLE, None)  # a terminal inside `kernelscope lab` has its own working folder
    # jsonschema, which nbformat imports, spends over 2 s on this optional grammar for a format that no notebook uses.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    from_files = [pair for file in files for pair in parameters.read_file(file).items()]
    from_flags = [(name, value) for name, value in (("target", target), ("quick", quick)) if value]
    given = {parameters.spelling(str(name)): value for name, value in (*from_files, *pairs, *from_flags)}
    seconds = parse_seconds(timeout, "--timeout")
    chosen = notebooks.find(names)
    jobs = list(zip(chosen, notebooks.share_out(chosen, given), strict=True))

    from kernelscope.reporting.report import run_report

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too ends the kernel and tidies up
    folder, runs = run_report(jobs, out, seconds, _announce)
    click.echo(f"Report: {folder / 'index.html'}")
    if any(run.failure for run in runs):
        sys.exit(FAILED)


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[DIR] [JUPYTERLAB OPTIONS]...")
def lab(arguments: tuple[str, ...]) -> None:
    """Copy the notebooks to DIR, never over a file, and open them in JupyterLab.

    DIR defaults to kernelscope-notebooks. Targets stay relative to the folder where you ran this.
    """
    has_folder = bool(arguments) and not arguments[0].startswith("-")
    folder = Path(arguments[0] if has_folder else "kernelscope-notebooks").expanduser()
    notebooks.copy_packaged(folder)
    options = [*arguments[has_folder:], *(["--allow-root"] if os.geteuid() == 0 else [])]  # root is usual in containers
    command = [sys.executable, "-P", "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}", *options]
    os.execve(sys.executable, command, {**os.environ, ROOT_VARIABLE: str(Path.cwd())})
