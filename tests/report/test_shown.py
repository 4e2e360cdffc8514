"""The verdict of a notebook whose cells are run again and edited, as in an editor."""

import sys
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import kernelscope as ks

PARAMETERS = 'target = "{}"\nmax_seconds = "{}"\nsave_to = "saved.json"\nseed = 1'
IMPORTS = "import importlib, kernelscope\nimportlib.reload(kernelscope)"  # as if this shell were the first to import it
ABOVE = "width = 4\ndef first(): return 1"
START = """
import kernelscope as ks
run = ks.Session("mine", globals())
def judged(is_right):
    error = ks.Finding(kind="wrong", severity="error", key="k", summary="", advice="")
    findings = [] if is_right else [error]
    return ks.Result(investigation="check", subject="net", summary="", decided=True, machine={}, findings=findings)
"""
PASSES, HAS_AN_ERROR, UNDECIDED = 0, 1, 3


@pytest.fixture
def cells(monkeypatch):
    """Runs the cells that are given, each under its id, and returns the session."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell puts its own there
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}), ipython_dir="ipython")

    def run(**sources):
        for cell, source in sources.items():
            shell.run_cell(source, store_history=True, cell_id=cell)
        return shell.user_ns["run"]

    run(parameters=PARAMETERS.format("", ""), unseen="def zeroth(): pass", imports=IMPORTS, above=ABOVE, start=START)
    yield run
    InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    "sources",
    [
        {"a": "run.show(judged(False))", "b": "run.show(judged(True))"},
        {"a": "for is_right in (False, True): run.show(judged(is_right))"},
        {"a": "run.show(judged(False))", "b": "run = ks.Session('next', globals())\nrun.show(judged(True))"},
    ],
)
def test_a_pass_on_a_subject_of_the_same_name_hides_no_error(cells, sources):
    cells(**sources)
    assert cells(**sources).verdict.exit_status == ks.load("saved.json").exit_status == HAS_AN_ERROR


@pytest.mark.parametrize(
    ("again", "status"),
    [("run.show(judged(True))", PASSES), ("'nothing is shown'", PASSES), ("run.show(1 / 0)", UNDECIDED)],
)
def test_a_cell_that_is_run_again_takes_its_result_along(cells, again, status):
    cells(first="run.show(judged(True))", a="run.show(judged(False))")
    assert cells(a=again).verdict.exit_status == status


@pytest.mark.parametrize("was_right", [True, False])
def test_a_result_is_withdrawn_when_a_cell_behind_it_is_edited(cells, was_right):
    check = "run.show(judged(fn()))"
    cells(model=f"def net(): return {was_right}", naming="fn = net", check=check)
    assert cells(model=f"def net(): return {was_right}").verdict.ok == was_right
    assert cells(model=f"def net(): return {not was_right}").verdict.exit_status == UNDECIDED
    assert cells(naming="fn = net", check=check).verdict.ok != was_right


@pytest.mark.parametrize(
    ("cell", "source", "status"),
    [
        ("model", "nets = [None]\nnets[0] = lambda: False", UNDECIDED),
        ("model", "nets = [None]  # mine\n\nnets[0] = lambda: True\nnets", PASSES),
        ("model", "if 1:\n    a = 1\n  b = 2", PASSES),
        ("parameters", PARAMETERS.format("", "30"), PASSES),
        ("scratch", "print(2)", PASSES),
        ("later", "run.show(judged(1))", PASSES),
    ],
)
def test_an_edit_that_may_matter_withdraws_a_result_and_none_touches_the_saved_file(
    cells, capsys, cell, source, status
):
    cells(model="nets = [None]\nnets[0] = lambda: True", check="%%time\nrun.show(judged(nets[0]()))")
    cells(later="run.show(judged(True))", scratch="print(1)")
    saved = ks.load("saved.json").exit_status
    assert (cells(**{cell: source}).verdict.exit_status, ks.load("saved.json").exit_status) == (status, saved)
    assert "Error in callback" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("sources", "status"),
    [
        ({"above": ABOVE}, PASSES),
        ({"above": "width=8"}, UNDECIDED),
        ({"above": f"%%time\n{ABOVE}"}, UNDECIDED),
        ({"imports": "def first(): return 2"}, UNDECIDED),
        ({"unseen": "def zeroth(): return 2"}, UNDECIDED),
        ({"below": "width = 8"}, PASSES),
        ({"below": ABOVE.replace("4", "8")}, PASSES),
    ],
)
def test_an_edit_above_the_session_is_told_from_a_new_cell(cells, sources, status):
    cells(check="run.show(judged(True))")
    assert cells(**sources).verdict.exit_status == status


def test_an_input_that_is_named_like_a_parameter_counts(cells):
    cells(model="shape = (4, 8)", check="run.show(judged(True))")
    assert cells(model="shape = (32,)").verdict.exit_status == UNDECIDED


def test_a_run_of_all_cells_keeps_what_it_has_shown_above_an_edit(cells):
    top = {"imports": IMPORTS, "above": ABOVE, "start": START, "a": "run.show(judged(False))"}
    cells(**top, model="right = False", b="run.show(judged(right))")
    assert not cells(**top, model="right = True", b="run.show(judged(right))").verdict.untested
    cells(a=top["a"])
    assert cells(model="right = False", b="run.show(judged(right))").verdict.untested


def test_a_cell_that_was_inserted_above_a_check_outdates_it(cells):
    check, model = "run.show(judged(right))", "right = {}\nrun.show(judged(True))"
    cells(first="right = True", check=check, inserted=model.format(True))
    cells(check=check)
    assert cells(inserted=model.format(False)).verdict.exit_status == UNDECIDED


@pytest.mark.parametrize("is_the_first", [True, False])
def test_so_does_one_that_a_run_from_the_top_has_reached(cells, is_the_first):
    top = {"imports": IMPORTS, "above": ABOVE, "start": START, "model": "net = [right]"}
    check = "run.show(judged(net[0]))"
    inserted = "right = {}" if is_the_first else "net[0] = {}"
    cells(**top | {"imports": f"{IMPORTS}\nright = True"}, check=check)
    before, after = ({}, top) if is_the_first else (top, {})
    assert cells(**before, inserted=inserted.format(True), **after, check=check).verdict.ok
    assert cells(**before, inserted=inserted.format(False)).verdict.exit_status == UNDECIDED


@pytest.mark.parametrize(("deleted", "status"), [("model", UNDECIDED), ("scratch", PASSES)])
def test_a_result_goes_with_a_deleted_cell_that_it_rests_on(cells, monkeypatch, deleted, status):
    cells(model="right = True", scratch="print(1)", check="run.show(judged(right))")
    shell = InteractiveShell.instance()
    monkeypatch.setattr(shell, "kernel", None, raising=False)
    monkeypatch.setattr(shell, "get_parent", lambda: {"metadata": {"deletedCells": [deleted]}}, raising=False)
    assert cells(retyped="right = False").verdict.exit_status == status


def test_a_result_that_is_shown_between_cells_belongs_to_none(cells):
    run = cells(a="run.show(judged(True))", b="wrong = judged(False)")
    run.show(InteractiveShell.instance().user_ns["wrong"])
    assert cells(b="wrong = judged(False)").verdict.exit_status == HAS_AN_ERROR


def test_a_wrong_parameter_is_refused_although_its_cell_sets_other_variables(cells):
    with pytest.raises(ks.KernelscopeError, match="max_seconds"):
        cells(parameters=PARAMETERS.format("", "ten")).max_seconds  # noqa: B018


def test_a_variable_is_no_parameter_unless_the_first_cell_sets_it(cells):
    assert cells(labels="threads = 64").parameters.threads is None


def test_a_target_follows_its_file_and_gives_way_when_it_is_cleared(cells):
    use = "fn, args, kwargs = run.call_or(fn, args)\nrun.show(judged(fn()))"
    cells(parameters=PARAMETERS.format("ops.py:case", ""), own="fn, args = lambda: False, ()")
    for is_right in (False, True):
        Path("ops.py").write_text(f"def case(): return lambda: {is_right}, ()")
        assert cells(use=use).verdict.ok == is_right
    assert not cells(parameters=PARAMETERS.format("", ""), use=use).verdict.ok


def test_a_target_that_no_cell_uses_is_not_passed(cells):
    Path("ops.py").write_text("def case(): return print, ()")
    verdict = cells(parameters=PARAMETERS.format("ops.py:case", ""), a="run.show(judged(True))").verdict
    assert (verdict.subject, verdict.exit_status) == ("net", UNDECIDED)
