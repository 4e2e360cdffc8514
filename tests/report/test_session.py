import logging
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import randn

import kernelscope as ks
from kernelscope.results.finding import Untested
from support import command, fake_comparison, write_notebook


def flat(x):
    return x.view(-1)


def squares(side=3):
    return torch.square, (torch.ones(side, side),)


@pytest.mark.parametrize("target", [squares, "squares"])
def test_a_target_may_be_a_case_or_its_name_defined_further_down(target):
    run = ks.Session("memory_format", names := {"target": target})
    names["squares"] = squares
    fn, (x,), _ = run.call_or(flat, (randn(2),))
    assert (fn, x.shape, run.name, run.has_target) == (torch.square, (3, 3), "squares", True)


def test_a_target_that_needs_arguments_gets_the_notebooks_own():
    run, x = ks.Session("grain_size", {"target": flat}), randn(2)
    assert run.call_or(torch.relu, (x,)) == (flat, (x,), {})
    call = run.case_or(squares).build(5)
    assert (call.fn, call.args[0].shape, run.name) == (flat, (5, 5), "flat")


def test_a_training_step_without_arguments_is_not_run_to_see_whether_it_is_a_case():
    weight = torch.ones(2, requires_grad=True)

    def step():
        (loss := weight.sum()).backward()
        return loss

    with pytest.raises(ks.KernelscopeError, match="takes no arguments"):
        ks.Session("training", {"target": step}).call_or(flat, (randn(2),))
    assert weight.grad is None


def test_the_results_are_not_saved_over_a_run_that_the_notebook_reads():
    (result := fake_comparison(a=1e-4, b=2e-4)).save("base.json")
    before = Path("base.json").read_bytes()
    with pytest.raises(ks.KernelscopeError, match="run_a"):
        ks.Session("compare_runs", {"run_a": "base.json", "save_to": "./base.json"}).show(result)
    assert Path("base.json").read_bytes() == before


def test_a_misspelt_target_is_refused_with_the_nearest_name():
    with pytest.raises(ks.KernelscopeError, match="Did you mean 'squares'"):
        ks.Session("memory_format", {"target": "sqares", "squares": squares}).call_or(flat, ())


@pytest.mark.parametrize("notebook", ["memory_format", "my own"])
def test_a_variable_of_the_users_with_a_parameters_name_stops_nothing(notebook):
    names = {"In": ["", "quick = True"], "quick": True, "device": "cuda:1", "shape": (2, 3, 224, 224)}
    assert ks.Session(notebook, names | {"log": logging.getLogger(), "sizes": [0]}).parameters.quick


def test_after_an_error_in_the_parameters_no_cell_goes_on_with_the_last_run():
    names = {"max_seconds": ""}
    names["run"] = ks.Session("memory_format", names)
    names["max_seconds"] = "soon"
    for use in (lambda run: run.call_or(flat, ()), lambda run: run.show(fake_comparison(a=1e-4, b=1e-4))):
        with pytest.raises(ks.KernelscopeError, match="max_seconds"):
            use(names["run"])


def test_a_changed_parameter_holds_at_once():
    run = ks.Session("grain_size", names := {"target": "", "sizes": ""})
    given = run.parameters
    names |= {"sizes": "4, 8", "target": squares}
    assert (given.sizes, run.case_or(lambda n=1: (flat, ())).name) == ([4, 8], "squares")


@pytest.mark.parametrize(
    ("cell", "name"), [("x, target = randn(2), randn(2)", "target"), ("shape = 2, 3, 224, 224\ncase = 1", "shape")]
)
def test_the_readers_own_variable_leaves_a_parameter_as_it_was(cell, name):
    names = {"In": [], "target": "squares", "shape": "3,4,5", "squares": squares, "randn": randn}
    names["run"] = ks.Session("grain_size", names)
    names["In"].append(cell)
    exec(cell, names)
    for run in (names["run"], ks.Session("grain_size", names)):
        assert (run.name, run.parameters.shape) == ("squares", (3, 4, 5))
    names["In"].append(f"{name} = 1.5")
    names[name] = 1.5
    with pytest.raises(ks.KernelscopeError, match=name):
        names["run"].show(fake_comparison(a=1e-4, b=1e-4))


def test_the_verdict_leaves_the_stories_out_and_the_saved_result_counts_them_apart():
    run, own = ks.Session("memory_format", {}), replace(fake_comparison(a=1e-4, b=2e-4), rows=[], decided=False)
    error = ks.Finding(kind="wrong", severity="error", key="k", summary="", advice="")
    run.show(own)
    run.show_story(replace(own, decided=True, findings=[error]))
    assert (run.verdict.findings, run.verdict.decided, run.verdict.subject) == ([], False, own.subject)
    assert run.result.summary == "Undecided, with no finding, besides 1 finding in the stories."


def test_what_a_story_examined_and_left_unchecked_stays_with_the_story():
    run, timed = ks.Session("memory_format", {}), replace(fake_comparison(a=1e-4, b=2e-4), rows=[])
    run.show(replace(timed, investigation="check", subject="mine"))
    run.show_story(replace(timed, subject="theirs", untested=[Untested("a GPU", "there is none.", essential=True)]))
    assert (run.result.subject, run.result._gaps(), run.result.decided) == ("mine", [], True)
    assert "theirs" not in run.result.examined
    assert [item.what for item in run.result.parts[1].untested] == ["a GPU"]


@pytest.mark.slow
def test_the_command_takes_a_name_that_the_notebook_defines_and_cites_its_cell_after_a_send():
    cells = [
        "import torch, kernelscope as ks\nrun = ks.Session('mine', globals())",
        "from kernelscope.worker import processes\nprocesses.can_fork = lambda: False",
        "def flat(x):\n    return x.view(-1)",
        "run.show(ks.check(*run.call_or(torch.relu, (torch.randn(3, 4),)), skip='compile'))",
    ]
    done = command(
        "kernelscope", "report", write_notebook("n.ipynb", *cells, parameters='target = ""'), "--target", "flat"
    )
    assert "Cause: view (cell 5, line 2: return x.view(-1))." in done.stdout, done.stderr
