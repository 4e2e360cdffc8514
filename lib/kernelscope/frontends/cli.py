"""The `kernelscope` command. Heavy imports wait until the call is known to be right."""

import errno
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kernelscope.call.targets import ROOT_VARIABLE, split_target
from kernelscope.checks.registry import CHECKS
from kernelscope.errors import KernelscopeError, UsageError
from kernelscope.files import check_markdown, check_own, write_markdown
from kernelscope.quantities import parse_seconds
from kernelscope.report import notebooks, parameters
from kernelscope.systems import require_posix

if TYPE_CHECKING:
    from kernelscope.report.report import NotebookRun
    from kernelscope.results.result import Result

FAILED, WRONG_CALL, INTERRUPTED = 1, 2, 130

CELL_SECONDS = 600
LONG_CELL_SECONDS = {"op_atlas": 3600, "model_atlas": 3600, "benchmarks": 3600}

_JSON = click.option("--json", type=Path, metavar="FILE", help="Save the result here.")
_QUICK = click.option("--quick", is_flag=True, help="Measure less, and leave more untested.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KernelscopeError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(WRONG_CALL if isinstance(error, UsageError) else FAILED)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            click.echo(
                f"Error: Cannot write the results: {error.strerror}. Free some space, and run it again.", err=True
            )
            ctx.exit(FAILED)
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
    require_posix("The kernelscope command")
    os.environ.pop(ROOT_VARIABLE, None)  # a terminal inside `kernelscope lab` has its own working folder


def _stop_as_on_ctrl_c() -> None:
    """So that `kill` and a closed terminal too end the probes and tidy up. Under nohup a hang-up stays ignored."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _announce(run: "NotebookRun") -> None:
    if run.failure:
        click.echo(f"{run.name} did not finish. {run.failure}", err=True)
        return
    untested = f" {len(gaps)} not checked." if (gaps := run.result._gaps()) else ""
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
@_QUICK
@click.option("--timeout", metavar="SECONDS", help="The longest one cell may run: for most notebooks, 600 s.")
def report(
    names: tuple[str, ...],
    target: str | None,
    pairs: tuple[tuple[str, str], ...],
    files: tuple[Path, ...],
    out: Path | None,
    quick: bool,
    timeout: str | None,
) -> None:
    """Run notebooks and write a report to share.

    NOTEBOOK is a packaged notebook's name or the path of an .ipynb file. The default is every topic notebook, or
    investigate when there is a target.

    --target and --quick override -p, which overrides -f. An empty value means the default, and a comma always separates
    values. A notebook that fails gets a page that says why, and the others still run. With --out, an earlier run moves
    to DIR/earlier. A killed run leaves a .unfinished-* folder, which you can delete.

    The exit status is 0 whatever was found, 1 if a notebook did not finish, 2 for a wrong call and 130 if interrupted.

    \b
    The parameters, which plain papermill takes too:
      target           the case to study; empty for the built-in subjects
      sizes, threads   the sizes and thread counts to try, as 1,2,4
      grain, grains    the argument that sets your kernel's grain, and its values
      shape            M, K and N of the built-in products, as 3x4x5
      max_seconds      the time for each sweep or check, as 30 or 2min
      max_memory       what one size may add, as 300MiB
      timing           whether to time as well as check
      lossy, grad      whether speed_up may lose precision, and has gradients on
      inference        whether start_here and fit_memory turn gradients off
      budget, objective, max_chunk_size, argument, candidates
                       as for ks.tune_chunks; ks.fit takes the budget too
      log              a log of somebody's search, to audit
      caps, device     as for ks.measure_overlap
      measured         a run that `kernelscope gpu --json` saved, to draw
      only, checks     an atlas's operators or models, as "kron, linalg.*", and its checks
      progress_file    a file from which the atlas goes on, and which stays
      run_a, run_b     the runs to compare
      quick            less of everything
      save_to          where else to save one notebook's results
    """
    from_files = [pair for file in files for pair in parameters.read_file(file).items()]
    from_flags = [(name, value) for name, value in (("target", target), ("quick", quick)) if value]
    given = {parameters.spelling(str(name)): value for name, value in (*from_files, *pairs, *from_flags)}
    default = ["investigate"] if not names and parameters.parse("target", given.get("target")) else notebooks.TOPICS
    _report(names or default, given, out, None if timeout is None else parse_seconds(timeout, "--timeout"))


def _report(names: Sequence[str], given: Mapping[str, object], out: Path | None, timeout: float | None) -> None:
    # jsonschema, which nbformat imports, spends over 2 s on this optional grammar for a format that no notebook uses.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    chosen = notebooks.find(names)
    jobs = list(zip(chosen, notebooks.share_out(chosen, given), strict=True))
    allowances = [values.get("max_seconds") for _, values in jobs]
    usual = max(LONG_CELL_SECONDS.get(notebook.name, CELL_SECONDS) for notebook in chosen)
    seconds = timeout or usual + max((a for a in allowances if isinstance(a, int | float)), default=0)

    from kernelscope.report.report import run_report

    _stop_as_on_ctrl_c()
    folder, runs = run_report(jobs, out, seconds, _announce)
    click.echo(f"Report: {folder / 'index.html'}")
    if any(run.failure for run in runs):
        sys.exit(FAILED)


def _conclude(investigate: Callable[[], "Result"], json: Path | None = None) -> "Result":
    """Print a result and save it. A file that cannot take it is refused before the work."""
    from kernelscope.report import terminal
    from kernelscope.results.storage import SIGNATURE

    if json:
        check_own(json, SIGNATURE)
    _stop_as_on_ctrl_c()
    result = investigate()
    for line in terminal.lines(result):
        click.echo(line)
    if json:
        result.save(json)
    return result


def _on_targets(command: Callable[..., None]) -> Callable[..., None]:
    """What `check` and `investigate` both take."""
    levels = click.Choice(["error", "warning"], case_sensitive=False)
    options = (
        click.argument("targets", nargs=-1, required=True, metavar="TARGET..."),
        click.option("--fail-on", type=levels, default="error", help="The mildest finding that fails: an error."),
        click.option("--markdown", type=Path, metavar="FILE", help="Write a summary for a pull request."),
        click.option("--max-seconds", metavar="SECONDS", help="For each target. With --quick it is 20."),
        _JSON,
        _QUICK,
    )
    for option in reversed(options):
        command = option(command)
    return command


def _run_on(
    targets: Sequence[str],
    checks: tuple[tuple[str, ...], tuple[str, ...]] | None,
    fail_on: str,
    markdown: Path | None,
    json: Path | None,
    max_seconds: str | None,
    quick: bool,
    accept: Path | None = None,
    update_accepted: bool = False,
) -> None:
    """`checks` are the names in --only and in --skip. Without them each target is investigated."""
    from kernelscope.frontends.gate import text
    from kernelscope.frontends.gate.accept_file import AcceptFile
    from kernelscope.results.storage import SIGNATURE

    for target in targets:
        split_target(target)
    seconds = None if max_seconds is None else parse_seconds(max_seconds, "--max-seconds")
    if update_accepted and not accept:
        raise UsageError("--update-accepted needs the file: add --accept FILE.")
    file = AcceptFile.read(accept, will_update=update_accepted)
    paths = [file.path.resolve()] if file.path else []
    if json:
        paths.append(check_own(json, SIGNATURE))
    if markdown:
        paths.append(check_markdown(markdown, text.MARKDOWN_SIGNATURE))
    if len(set(paths)) < len(paths):
        raise UsageError("--accept, --markdown and --json each need a file of their own.")

    from kernelscope.api.investigate import QUICK_SECONDS
    from kernelscope.frontends.gate.command import Command, choice_of

    _stop_as_on_ctrl_c()
    seconds = seconds or (QUICK_SECONDS if quick else None)
    run = Command(file, checks and choice_of(*checks), fail_on, seconds, update_accepted, click.echo).run(targets)
    if update_accepted:
        run, changes = run.updated()
        click.echo(changes)
    if checks or len(run.outcomes) > 1 or fail_on != "error":
        click.echo("\n".join([*text.about_the_file(run), run.summary]))
    if json:
        run.as_found().save(json)
    if markdown:
        write_markdown(markdown, text.markdown(run), signature=text.MARKDOWN_SIGNATURE)
    sys.exit(run.exit_status)


@main.command()
@click.option("--only", multiple=True, metavar="NAMES", help=f"Run only these checks, or all: {', '.join(CHECKS)}.")
@click.option("--skip", multiple=True, metavar="NAMES", help="Leave out these checks.")
@click.option("--accept", type=Path, metavar="FILE", help="The faults that you know of and accept, in TOML.")
@click.option("--update-accepted", is_flag=True, help="Add new faults to that file, and remove those that are gone.")
@_on_targets
def check(targets: tuple[str, ...], only: tuple[str, ...], skip: tuple[str, ...], **options: Any) -> None:
    """Check that cases are right, as ks.check does. It times nothing, and allows each half an hour.

    TARGET is FILE.py:CASE or MODULE:CASE. The exit status is 1 if an error is found, and 3 if it is undecided.
    """
    _run_on(targets, (only, skip), **options)


@main.command()
@_on_targets
def investigate(targets: tuple[str, ...], **options: Any) -> None:
    """Check cases and then look for speed, as ks.investigate does. It allows each two minutes.

    TARGET is FILE.py:CASE or MODULE:CASE. The exit status is 1 if an error is found, and 3 if it is undecided.
    """
    _run_on(targets, None, **options)


@main.command()
@click.argument("run_a")
@click.argument("run_b")
@click.option("--out", type=Path, metavar="DIR", help="Write a report here too.")
def diff(run_a: str, run_b: str, out: Path | None) -> None:
    """List what is new, gone or changed between two runs.

    RUN_A is the earlier. Each is a run's folder or a saved result. The exit status is 1 if RUN_B has a new error or
    warning, and 3 if the two could not be compared.
    """
    from kernelscope.report import saved_runs

    result = _conclude(partial(saved_runs.diff, run_a, run_b))
    if out:
        _report(["compare_runs"], {"run_a": run_a, "run_b": run_b}, out, None)
    if any(finding.severity != "note" for finding in result.findings):
        sys.exit(FAILED)
    sys.exit(result.exit_status)


@main.command()
@_JSON
@_QUICK
def gpu(json: Path | None, quick: bool) -> None:
    """Test kernelscope itself on this machine's GPU.

    It checks the embedding cache and the engine, and measures how well the cache overlaps a training step.
    """
    from kernelscope.frontends.gpu import self_test

    sys.exit(_conclude(partial(self_test.run, quick), json).exit_status)


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[DIR] [JUPYTERLAB OPTIONS]...")
def lab(arguments: tuple[str, ...]) -> None:
    """Open the notebooks in JupyterLab.

    They are copied to DIR, by default kernelscope-notebooks, and no file there is replaced. Targets stay relative to
    the folder where you ran this.
    """
    has_folder = bool(arguments) and not arguments[0].startswith("-")
    folder = Path(arguments[0] if has_folder else "kernelscope-notebooks").expanduser()
    notebooks.copy_packaged(folder)
    options = [*arguments[has_folder:], *(["--allow-root"] if os.geteuid() == 0 else [])]  # root is usual in containers
    command = [sys.executable, "-P", "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}", *options]
    if not any("default_url" in option for option in options):
        command.append(f"--LabApp.default_url=/lab/tree/{notebooks.FIRST}.ipynb")
    os.execve(sys.executable, command, {**os.environ, ROOT_VARIABLE: str(Path.cwd())})
