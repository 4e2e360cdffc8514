"""The faults are planted, through a backend or through code that knows it is being compiled, so most need no C++."""

import operator
import os
import time
from functools import partial

import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from kernelscope.checks.compile import toolchain
from kernelscope.checks.compile.history import History
from kernelscope.checks.compile.variants import ArgumentChange, Compiled, Inputs
from support import alarms, errors, kinds, only_error, python, run_script

pytestmark = pytest.mark.slow

TRACED = {"backend": "eager"}
UNTRACED = torch.compiler.disable(lambda x: x.sin())


class Fickle(nn.Module):
    def forward(self, x):
        return x * 1.1 if torch.compiler.is_compiling() else x


class FickleGradient(nn.Module):
    def forward(self, x):
        return (x + x.detach()) / 2 if torch.compiler.is_compiling() else x * 1


def network(layer):
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), layer, nn.Linear(4, 4)), nn.Linear(4, 2))


def backend_that(spoil):
    """It runs the graph as it is, and then lets `spoil` at the inputs and outputs."""
    return {"backend": lambda graph, _: lambda *inputs: spoil(graph, inputs, list(graph(*inputs)))}


def test_inductor_on_a_healthy_model_leaves_the_users_cache_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "mine"))
    result = ks.check_compile(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.GELU()), (randn(3, 4),), max_seconds=400)
    assert (result.ok, result.findings, result.untested) == (True, [], [])
    assert not any(path.is_file() for path in (tmp_path / "mine").rglob("*"))


@pytest.mark.parametrize(("layer", "is_backward"), [(Fickle(), False), (FickleGradient(), True)])
def test_the_module_is_named_and_leaving_it_out_is_the_remedy(layer, is_backward):
    model = network(layer)
    finding = only_error(ks.check_compile(model, (randn(3, 4),), options=TRACED))
    assert (finding.data["module"], finding.data["leave_out"]) == ("model.1.1", ["model.1.1"])
    assert (finding.data["backward"], finding.data["same"], finding.script) == (is_backward, False, None)
    assert "without your code" in finding.data["no_script"]
    assert "forward" not in vars(layer)


def test_a_lost_write_to_an_argument():
    options = {"backend": lambda graph, _: lambda *inputs: graph(*(each.clone() for each in inputs))}
    assert only_error(ks.check_compile(lambda x: x.add_(1) * 2, (randn(3),), options=options)).data["where"] == "x"


def test_a_result_that_shares_memory_only_when_compiled():
    options = backend_that(lambda graph, inputs, outputs: [inputs[-1]])
    finding = only_error(ks.check_compile(lambda x: x.clone(), (randn(3),), options=options))
    assert "output shares the memory of x" in finding.summary


def test_a_fault_that_needs_an_earlier_call_at_another_size():
    def once_dynamic(graph, inputs, outputs):
        return [outputs[0] + 1] if any(isinstance(each, int) for each in inputs) else outputs

    finding = only_error(ks.check_compile(torch.sin, (randn(3, 4),), options=backend_that(once_dynamic)))
    assert "after a change to size 4" in finding.summary
    assert finding.data["options"] == {"dynamic": False}


def test_a_scalar_that_is_baked_in():
    def ignores_the_scale(graph, _):
        for node in graph.graph.nodes:
            if node.target is operator.mul:
                node.args = (node.args[0], 2)
        graph.recompile()
        return graph

    result = ks.check_compile(lambda x, scale: x * scale, (randn(3), 2), options={"backend": ignores_the_scale})
    assert "scale=3" in only_error(result).summary


def test_a_fault_in_another_layout():
    options = backend_that(lambda graph, inputs, outputs: outputs if inputs[-1].is_contiguous() else [-outputs[0]])
    assert "transposed" in only_error(ks.check_compile(torch.sin, (randn(3, 4),), options=options)).summary


def test_a_fault_of_torchs_own_gets_a_script_with_that_op_alone():
    def pool(x):
        return nn.functional.avg_pool2d(x.tanh(), 3, 2, ceil_mode=True) * 2

    result = ks.check_compile(pool, (randn(2, 3, 8, 10),), max_seconds=400)
    assert result.decided
    for finding in errors(result):  # none, once torch has mended pytorch/pytorch#198119
        assert (finding.data["ops"], finding.data["stage"]) == (["avg_pool2d"], "inductor")
        assert "AssertionError" in run_script(finding).stderr


def test_breaks_and_recompilations_have_their_line_reason_and_cost():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            y = x.tanh()
            return y * 2 if y.sum() > 0 else y * 3

    result = ks.check_compile(Counting(), (randn(4, 8),), options=TRACED)
    (recompiles, broken), first = result.findings, Counting.forward.__code__.co_firstlineno
    assert (result.ok, kinds(result)) == (True, ["recompiles", "graph_break"])
    assert (recompiles.data["source"], broken.data["source"]) == tuple(f"test_compile.py:{first + n}" for n in (1, 3))
    assert "self.calls" in recompiles.data["reason"]
    assert "branches on a tensor" in broken.data["reason"]
    assert min(recompiles.data["seconds"], broken.data["seconds"]) > 0


def test_a_call_that_is_compiled_already_gets_an_error_inside_check():
    model, x = network(Fickle()), randn(3, 4)
    finding = only_error(ks.check(torch.compile(model, **TRACED), (x,), only="compile", max_seconds=400))
    assert finding.data["as_given"]
    assert finding.data["module"].endswith("1.1")


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x * 2 if x.sum() > 0 else x, "torch cannot compile it"),
        (lambda x: UNTRACED(x), "no graph"),
    ],
)
def test_what_torch_does_not_compile_is_untested(fn, reason):
    result = ks.check_compile(fn, (randn(3),), options=TRACED | {"fullgraph": "cannot" in reason})
    assert (result.ok, alarms(result)) == (False, [])
    assert reason in result.untested[0].reason


def test_without_a_compiler_the_other_checks_go_on():
    code = "import torch, kernelscope as ks; r = ks.check(torch.sin, (torch.randn(3, 4),), only='all')\n"
    code += "print(r.details['verdict'], sum(bool(part.details['judged']) for part in r.parts), r.untested)"
    printed = python(code, env=os.environ | {"CXX": "no-such-compiler"}).stdout
    assert printed.startswith("NOT CHECKED 5")
    assert "needs a C++ compiler" in printed


def test_a_short_allowance_says_how_long_compiling_needs(monkeypatch):
    monkeypatch.setattr(toolchain, "prepare", partial(time.sleep, 1000))  # however fast the machine or warm its cache
    result = ks.check(torch.sin, (randn(3, 4),), only="all", max_seconds=4)
    assert (result.ok, result.untested[0].code) == (False, "out of time")
    assert result.details["enough_seconds"] > 4


def test_a_misspelt_option_is_refused():
    with pytest.raises(ks.KernelscopeError, match="Did you mean 'dynamic'"):
        ks.check_compile(torch.sin, (randn(3),), options={"dinamic": True})


def test_a_small_difference_does_not_hide_a_large_one_at_another_size():
    def f(x):
        return x * (1.002 if len(x) == 3 else 2) if torch.compiler.is_compiling() else x * 1

    assert "size 4" in only_error(ks.check_compile(f, (randn(3, 4),), options=TRACED)).summary


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (ArgumentChange("scale", 2, 4), [((9, 5), 2), ((9, 5), 3)]),
        (ArgumentChange("x", 2, 9, 0), [((2, 5), 4), ((3, 5), 4)]),
    ],
)
def test_a_script_makes_the_earlier_calls_with_the_other_values(change, expected):
    before = Inputs(), Inputs(change=change._replace(new=3)), Inputs(change=ArgumentChange("other", 1, 7))
    made = []
    names = {"torch": torch, "f": None, "run": lambda _, args: made.append((args[0].shape, args[1]))}
    names["inputs"] = lambda: [randn(9, 5), 4 if change.dim is None else torch.tensor(4)]
    exec(History.of(Compiled(Inputs(change=change), before)).calls("f"), names)
    assert made == expected


@pytest.mark.parametrize(("fn", "more"), [(nn.Flatten(), ()), (torch.unsafe_split, (3,))])
def test_a_view_of_the_input_in_both_runs_is_no_fault(fn, more):
    result = ks.check_compile(fn, (randn(3, 4, 5), *more), options=TRACED)
    assert (result.ok, alarms(result)) == (True, [])
