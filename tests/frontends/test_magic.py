import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from kernelscope.frontends.magic import LINE, call_of
from support import python


@pytest.fixture
def names():
    return {"torch": torch, "nn": nn, "model": nn.Linear(4, 2), "x": randn(3, 4), "batch": {"input": randn(3, 4)}}


@pytest.mark.parametrize(
    ("code", "is_the_model", "arguments"),
    [
        ("model(x)", True, 1),
        ("model(**batch)", True, 0),
        ("model(x.T.contiguous().T)", True, 1),
        ("model(torch.ones(3, 4))  # a comment", True, 1),
        ("model(x).sum()", False, 1),
        ("torch.sum(model(x) * batch['input'][:, :2])", False, 2),
        ("x @ x.T + 1", False, 1),
    ],
)
def test_the_whole_expression_is_the_call(names, code, is_the_model, arguments):
    call, _ = call_of(code, names)
    assert (call.fn is names["model"], len(call.args)) == (is_the_model, arguments)
    assert call().equal(eval(code, names))


@pytest.mark.parametrize(
    "inner",
    [
        "layers[-1](x)",
        "heads['a'](x)",
        "model.forward(x)",
        "predict(x)",
        "predict(torch.randn(3, 4))",
        "model.train()(x)",
        "model(torch.randn(3, 4))",
        "step()",
        "torch.func.functional_call(model, {}, (x,))",
        "torch.kron(x, x)",
        "x.matmul(w)",
        "x @ w",
    ],
)
def test_no_part_of_the_computation_runs_before_the_check(inner):
    model, x = nn.BatchNorm1d(4), randn(3, 4)
    names = {"torch": torch, "model": model, "layers": [model], "heads": {"a": model}, "x": x, "w": randn(4, 4)}
    names |= {"predict": torch.no_grad()(lambda x: model(x)), "step": lambda: model(x), "y": randn(())}
    call, _ = call_of(f"torch.dist({inner}, y)", names)
    assert (call.fn is torch.dist, model.num_batches_tracked) == (False, 0)


@pytest.mark.parametrize(
    "code",
    [
        "head(torch.utils.checkpoint.checkpoint(layers[0], x, use_reentrant=False))",
        "head(torch.func.functional_call(layers[0], {}, (x,)))",
        "head(torch.cat([layer(x) for layer in layers]))",
        "head(torch.cat([layer(make()) for layer in layers]) + x)",
        "head(centre.norm(x))",
        "head(torch.vmap(twice)(x))",
        "head(torch.ops.aten.sin(x))",
        "torch.cat([x.view(-1), x[0]])",
        "relu(-x.view(-1))",
    ],
)
def test_what_may_be_the_users_own_code_is_examined_with_the_rest(code):
    class Centre:
        def __init__(self):
            self.mean = torch.zeros(4)

        def norm(self, x):
            return x - self.mean.add_(1)

    norm, centre, x = nn.BatchNorm1d(4), Centre(), randn(3, 4)
    names = {"torch": torch, "relu": nn.functional.relu, "head": nn.Linear(4, 2), "layers": [norm], "x": x}
    call, name = call_of(code, names | {"centre": centre, "twice": lambda x: 2 * x, "make": lambda: randn(3, 4)})
    assert (name, norm.num_batches_tracked, centre.mean.sum()) == (code, 0, 0)
    assert any(each is x for each in call.args)


@pytest.mark.parametrize(
    "making", ["**{k: torch.as_tensor(batch[k]) for k in batch}", "x.add(batch[k]) if k in batch else x"]
)
def test_a_part_that_has_no_value_by_itself_does_no_harm(names, making):
    names["k"] = "left by an earlier loop"
    assert call_of(f"model({making})", names)[0]().equal(eval(f"model({making})", names))


@pytest.mark.parametrize(
    "making",
    [
        "make(3)",
        "**encode('A text'.lower()).copy()",
        "x.to(model.weight.device)[:, :]",
        "torch.cat([x, torch.ones_like(x)])",
        "(x - x.mean()) / x.std()",
        "x.view(x.size(0), -1)",
        "next(iter([make(2)]))",
        "next(iter(loader))",
        "torch.randn(len(x), model.in_features)",
    ],
)
def test_a_call_that_only_makes_the_input_is_not_examined(names, making):
    names |= {"make": lambda rows: randn(rows, 4), "encode": lambda text: {"input": randn(len(text), 4)}}
    names["loader"] = torch.utils.data.DataLoader(randn(6, 4), batch_size=3)
    assert call_of(f"model({making})", names)[0].fn is names["model"]


@pytest.mark.parametrize(
    "code", ["", "model", "x = 1", "1 + 1", "model(x", "check(model(x))", "model(torch.ones(3, 4)).sum()"]
)
def test_what_is_no_call_is_refused_with_an_example(names, code):
    with pytest.raises(ks.KernelscopeError, match=r"Write %ks model\(x\)"):
        call_of(code, names)


@pytest.mark.parametrize(
    ("line", "name", "code"),
    [
        ("model (x)", None, "model (x)"),
        ("check(x)", None, "check(x)"),
        ("x @ w", None, "x @ w"),
        (" ks.check_layouts  model(x)", "check_layouts", "model(x)"),
        ("check-layouts model(x)", "check-layouts", "model(x)"),
        ("check_empty (x @ w).sum()", "check_empty", "(x @ w).sum()"),
        ("checked (x)", None, "checked (x)"),
        ("check --quick model(x)", "check", "--quick model(x)"),
        ("check --max-seconds 30 model(x)", "check", "model(x)"),
        ("check model(x) --max-seconds 30", "check", "model(x)"),
        ("check f(x) --max-seconds 3  # soon", "check", "f(x)"),
        ("f(x, sep='; #')", None, "f(x, sep='; #')"),
        ("model(x); # quietly", None, "model(x)"),
        ("--max-seconds=2min check model(x)", "check", "model(x)"),
    ],
)
def test_the_line_as_people_type_it(line, name, code):
    assert LINE.fullmatch(line).group("name", "code") == (name, code)


@pytest.mark.slow
def test_it_works_in_a_terminals_ipython_and_cites_the_cell():
    done = python("""
from IPython.terminal.interactiveshell import TerminalInteractiveShell
shell = TerminalInteractiveShell.instance(simple_prompt=True)
for cell in (
    "%load_ext kernelscope",
    "import torch\\ndef flat(x, mask):\\n    return (x * mask).view(-1)\\nx = torch.randn(3, 4)",
    "result = %ks check_layouts flat(x, mask={'a': 2}['a'])",
    "print(result.subject, result.findings[0].data['source'])",
    "result = %ks --max-seconds 5 x.exp().sum();",
    "print(result.investigation, result.ok)",
    "with torch.no_grad():\\n    %ks check_empty x.sin()",
    "%ks check_empty x.tan();\\n%ks check_empty x.cos()\\n# the end",
    "%ks check_empty x.abs()\\n%ks check_empty x.abs()",
    "%%time\\n%ks check_empty x.neg()",
    "%ks chek flat(x, 1)",
    "%ks check flat(xx, 1);",
):
    shell.run_cell(cell, store_history=True)
""")
    assert "\nflat cell 2, line 3: return (x * mask).view(-1)\ninvestigate True\n" in done.stdout, done.stderr
    assert [done.stdout.count(f"check_empty of x.{op}():") for op in ("sin", "cos", "tan")] == [1, 1, 0]
    assert [done.stdout.count(f"check_empty of x.{op}():") for op in ("abs", "neg")] == [2, 1]
    assert "Did you mean 'check'?" in done.stdout
    assert "In flat(xx, 1), name 'xx' is not defined." in done.stdout
