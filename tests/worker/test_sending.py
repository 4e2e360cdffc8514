"""A call that cannot be forked is sent to a fresh process, and must be the same call there."""

import ctypes
import importlib.util
import socket
import sys
import threading
import time
from functools import partial, wraps
from pathlib import Path

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

import kernelscope as ks
from kernelscope.worker.processes import isolate
from kernelscope.worker.worker import can_fork_without_autograd
from support import errors, kinds, python, scrambles

pytestmark = pytest.mark.usefixtures("cannot_fork")


def layouts(fn, *args):
    return ks.check_layouts(fn, args, timing=False)


# As IPython runs a cell: in `__main__`, with its text in no file.
IN_A_CELL = """
import linecache, os, sys
os.environ["TRITON_INTERPRET"] = "1"
import torch, kernelscope as ks
from torch import nn, randn
from kernelscope.worker import processes
processes.can_fork = lambda: False
text = {cell!r}
linecache.cache["<cell>"] = len(text), None, text.splitlines(True), "<cell>"
exec(compile(text, "<cell>", "exec"))
for faulty in (False, True):
    result = ks.check_layouts(*case(faulty), timing=False)
    print(result.ok, sorted({{finding.kind for finding in result.findings}}), result.untested)
print(result.findings[0].data["source"])
"""

AS_IF_CONTIGUOUS = """
def read(x, faulty: bool):
    return x.as_strided([3, 4], [4, 1]) if faulty and x.stride() == (1, 3) else x
"""

CELLS = {
    "function and class": """
class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, faulty):
        ctx.faulty = faulty
        return 2 * x
    @staticmethod
    def backward(ctx, gradient):
        return 2 * read(gradient, ctx.faulty), None
class Net(nn.Linear):
    def forward(self, x, faulty):
        return Twice.apply(super().forward(x), faulty)
def case(faulty):
    return Net(4, 4), (randn(3, 4), faulty)
""",
    "custom op": """
@torch.library.custom_op("cell::twice", mutates_args=())
def twice(x: torch.Tensor, faulty: bool) -> torch.Tensor:
    return 2 * x
twice.register_autograd(
    lambda ctx, gradient: (2 * read(gradient, ctx.faulty), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "faulty", inputs[1]),
)
def case(faulty):
    return twice, (randn(3, 4), faulty)
""",
    "torch.ops": """
@torch.library.custom_op("cell::twice", mutates_args=())
def twice(x: torch.Tensor, faulty: bool) -> torch.Tensor:
    raise NotImplementedError
twice.register_kernel("cpu")(lambda x, faulty: 2 * read(x, faulty))
twice.register_autograd(lambda ctx, gradient: (2 * gradient, None))
def case(faulty, add=torch.ops.aten.add.Tensor, sine=torch.ops.aten.sin):
    return lambda x: add(sine(torch.ops.cell.twice(x, faulty)), 1), (randn(3, 4),)
""",
    "Triton": """
import triton, triton.language as tl
@triton.jit
def doubled(value):
    return 2 * value
@triton.jit
def kernel(source, target, row_stride, stride, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(target + row * WIDTH + columns, doubled(tl.load(source + row * row_stride + columns * stride)))
def twice(x, faulty):
    y = x.new_empty(x.shape)
    kernel[(len(x),)](x, y, *read(x, faulty).stride(), WIDTH=4)
    return y
def case(faulty):
    return twice, (randn(3, 4), faulty)
""",
    "ScriptModule in training": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(3, 4))
    def forward(self, x, faulty: bool):
        return x * read(self.weight.detach(), faulty) * self.weight
def case(faulty):
    model = torch.jit.script(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    def step(x):
        model(x, faulty).sum().backward()
        assert optimizer.param_groups[0]["params"][0].grad is not None
        optimizer.step()
    return step, (randn(3, 4),)
""",
    "scripted function": """
def case(faulty):
    return torch.jit.script(read), (randn(3, 4), faulty)
""",
    "parametrized": """
def case(faulty):
    model = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        nn.utils.weight_norm(nn.Linear(4, 4)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    )
    model.register_forward_pre_hook(lambda module, args: read(args[0], faulty))
    return model.eval(), (randn(3, 4),)
""",
    "compiled": """
def case(faulty):
    def backend(graph, inputs):
        return lambda *inputs: graph(*(read(x, faulty) if torch.is_tensor(x) else x for x in inputs))
    compiled = torch.compile(lambda x: x.sin(), backend=backend, dynamic=False)
    compiled(x := randn(3, 4))
    return compiled, (x,)
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("cell", CELLS)
def test_what_a_cell_defines_is_checked(cell):
    if cell == "Triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    done = python(IN_A_CELL.format(cell=AS_IF_CONTIGUOUS + CELLS[cell]))
    assert done.stdout.startswith("True [] []\nFalse ['wrong'] []\n"), done.stderr[-3000:]
    assert cell != "parametrized" or done.stdout.endswith("<cell>:3\n")


@pytest.mark.slow
def test_a_triton_kernel_for_the_gpu_arrives_with_its_source():
    triton = pytest.importorskip("triton")

    def kernel(pointer, size):
        pass

    sent = triton.runtime.JITFunction(kernel, do_not_specialize=["size"])
    assert isolate(lambda: (sent.src, sent.do_not_specialize), timeout=60).value == (sent.src, ["size"])


SWITCHES = """
import torch
from kernelscope.worker import processes
processes.can_fork = lambda: False
def read():
    b = torch.backends
    return (
        torch.get_float32_matmul_precision(), b.cuda.matmul.allow_tf32, b.cudnn.allow_tf32, b.cudnn.benchmark,
        b.cudnn.deterministic, b.cudnn.enabled, b.mkldnn.enabled, b.cuda.flash_sdp_enabled(),
        b.cuda.mem_efficient_sdp_enabled(), b.mha.get_fastpath_enabled(),
        b.cuda.matmul.allow_fp16_reduced_precision_reduction, torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(), torch.empty(1).device, torch.empty(1).dtype,
        (torch.tensor(1e-30, dtype=torch.float32, device="cpu") * 1e-10).item(), torch.is_anomaly_enabled(),
    )
before, b = read(), torch.backends
b.cuda.matmul.allow_tf32, b.cudnn.allow_tf32, b.cudnn.benchmark, b.cudnn.deterministic = True, False, True, True
b.cudnn.enabled = b.mkldnn.enabled = b.cuda.matmul.allow_fp16_reduced_precision_reduction = False
b.cuda.enable_flash_sdp(False), b.cuda.enable_mem_efficient_sdp(False), b.mha.set_fastpath_enabled(False)
torch._C._set_deterministic_algorithms(True, warn_only=True)
torch.set_default_device("meta"), torch.set_default_dtype(torch.float64), torch.set_flush_denormal(True)
torch.set_anomaly_enabled(True)
assert all(old != new for old, new in zip(before, read()))
outcome = processes.isolate(read, timeout=60)
assert outcome.value == read(), (outcome, read())
"""


@pytest.mark.slow
def test_torchs_switches_reach_the_probe():
    done = python(SWITCHES)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_precision_that_was_set_the_new_way_reaches_it():
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("needs torch 2.9")
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        assert isolate(lambda: torch.backends.mkldnn.matmul.fp32_precision, timeout=60).value == "bf16"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
        return importlib.import_module(name)

    return write


@pytest.mark.slow
def test_what_was_set_after_an_import_is_set_there_too(own_module):
    settings = own_module("own_settings", "FAST = False\nclass Flags:\n    fused = False")
    model = own_module(
        "own_model",
        "import own_settings\nfrom own_settings import Flags\nMISSING, SCALE = object(), 1\n"
        "def run(x, bias=MISSING):\n"
        "    return (bias is MISSING, own_settings.FAST, Flags.fused, SCALE)",
    )
    settings.FAST, settings.Flags.fused, model.SCALE = True, True, 2
    assert isolate(lambda: model.run(0), timeout=60).value == (True, True, True, 2)


@pytest.mark.slow
def test_a_function_put_in_place_of_a_librarys_is_what_gets_checked(monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", wraps(nn.Tanh.forward)(lambda self, x: scrambles(x).tanh()))
    assert kinds(layouts(nn.Tanh(), randn(3, 4))) == ["wrong"]


@pytest.mark.slow
def test_an_op_from_a_module_that_the_call_never_names_is_registered(own_module, request):
    ops = own_module(
        "own_ops",
        "import torch\nlibrary = torch.library.Library('sent', 'DEF')\nlibrary.define('flat(Tensor x) -> Tensor')\n"
        "library.impl('flat', lambda x: x.view(-1) + 1, 'CompositeImplicitAutograd')",
    )
    request.addfinalizer(ops.library._destroy)  # the op would outlive its module, and no later call could be sent
    assert kinds(layouts(lambda x: torch.ops.sent.flat(x), randn(3, 4))) == ["raises"]


@pytest.mark.slow
def test_hooks_gradients_and_a_lock_arrive():
    model, lock, seen = nn.Linear(2, 1), threading.Lock(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    optimizer.register_step_pre_hook(lambda *_: seen.append("step"))
    model.bias.register_hook(lambda gradient: 10 * gradient)
    model.bias.grad = torch.ones(1)

    def step():
        with lock:
            model(torch.ones(2)).backward()
            optimizer.step()
        return model.bias.grad.item(), seen

    assert isolate(step, timeout=60).value == (11, ["step"])


@pytest.mark.slow
def test_a_slice_is_sent_with_its_strides_and_without_the_rest_of_its_storage():
    batch = randn(100_000, 8)[:4, ::2]
    values, strides, held = isolate(lambda: (batch, batch.stride(), batch.untyped_storage().nbytes()), timeout=60).value
    assert (values.equal(batch), strides, held) == (True, (8, 2), 31 * 4)


CANNOT_BE_PICKLED = """
import socket, torch
def case(size=3):
    held = socket.socket()
    return lambda x: (held, x.view(-1))[1], (torch.randn(size, 4),)
"""


@pytest.mark.slow
def test_a_call_that_cannot_be_pickled_is_built_from_its_target():
    Path("ops.py").write_text(CANNOT_BE_PICKLED)
    assert [finding.kind for finding in errors(ks.check("ops.py:case", only="layouts"))] == ["raises"]


def test_without_a_target_it_is_refused_with_an_offer_that_works(monkeypatch):
    with socket.socket() as held:
        x, call = randn(3, 4), lambda x: (held, functional.dropout(scrambles(x)))[1]
        with pytest.raises(ks.KernelscopeError, match=r"cannot pickle 'socket'.*as a target.*KERNELSCOPE_IN_PROCESS=1"):
            layouts(call, x)
        monkeypatch.setenv("KERNELSCOPE_IN_PROCESS", "1")
        before = x.clone(), torch.get_rng_state()
        assert kinds(layouts(call, x)) == ["wrong"]
    torch.testing.assert_close((x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert x.is_contiguous()


@pytest.mark.slow
def test_an_op_that_no_import_registers_is_not_blamed_on_the_call():
    done = python("""
import torch, kernelscope as ks
from kernelscope.worker import processes
processes.can_fork = lambda: False
library = torch.library.Library("cell", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: 2 * x, "CompositeImplicitAutograd")
ks.check(lambda x: torch.ops.cell.twice(x), (torch.randn(3),))
""")
    assert "does not register the op cell::twice" in done.stderr
    assert "fails on its own" not in done.stderr


def segfault(x):
    ctypes.string_at(0)


def hang(x):
    time.sleep(1000)


def overrun(x):
    ctypes.memset(x.data_ptr() + x.nbytes, 0, 8)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "kind"), [(segfault, "crash"), (hang, "hang"), (overrun, "overrun")])
def test_without_forks_a_fault_is_found_and_no_innocent_variant_is_blamed(fault, kind, no_forks):
    def call(x):
        if x.stride() == (1, 3):
            fault(x)
        return x + 1

    result = layouts(call, torch.arange(12).view(3, 4))
    assert (kinds(result), result.untested) == ([kind], [])
    assert {row["layout"] for row in result.rows if row["status"] != "ok"} == {"transposed"}


@pytest.mark.slow
def test_a_sweep_sends_its_case_once(workers_may_write):
    Path("ops.py").write_text(
        "import torch\nwith open('imports', 'a') as log:\n    log.write('.')\n"
        "def case(size=4):\n    return torch.relu, (torch.ones(size),)"
    )
    assert ks.scan_sizes("ops.py:case", [4, 8, 16], max_seconds=5).rows
    assert Path("imports").read_text() == ".."


def test_a_module_arrives_from_its_own_file_when_another_has_taken_its_name(monkeypatch, tmp_path):
    for folder in ("earlier", "later"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "twice_named.py").write_text(f"def home():\n    return {folder!r}")
    monkeypatch.syspath_prepend(tmp_path / "earlier")
    home = importlib.import_module("twice_named").home
    monkeypatch.syspath_prepend(tmp_path / "later")
    assert isolate(home, timeout=60).value == "earlier"


FLAGGED = """
import contextvars, functools, threading, types, torch
FAST, MISSING = False, object()
CONFIG, LOGGED = types.SimpleNamespace(fast=False), types.SimpleNamespace(fast=False, log=None)
VARIABLE, LOCAL = contextvars.ContextVar("fast", default=False), threading.local()
class Options:
    @staticmethod
    def static():
        return FAST
    @property
    def flag(self):
        return FAST
@functools.cache
def cached():
    return FAST
def read(marker, config=CONFIG):
    import own_late
    flags = Options.static(), Options().flag, cached(), own_late.FAST, getattr(Options, "fast", False), config.fast
    return *flags, LOGGED.fast, VARIABLE.get(), getattr(LOCAL, "fast", False), read.fast, marker is MISSING
read.fast = False
"""


@pytest.mark.slow
def test_a_setting_arrives_however_the_code_reads_it(own_module):
    late, own = own_module("own_late", "FAST = False"), own_module("own_flagged", FLAGGED)
    own.FAST = late.FAST = own.Options.fast = own.CONFIG.fast = own.LOGGED.fast = own.LOCAL.fast = own.read.fast = True
    own.VARIABLE.set(True)
    with open("log", "w") as own.LOGGED.log:
        assert isolate(partial(own.read, own.MISSING), timeout=60).value == (True,) * 11


@pytest.mark.slow
def test_hooks_and_wrapped_patches_arrive(monkeypatch):
    def doubling(module, args):
        return 2 * args[0]

    modules = [torch.fx.symbolic_trace(nn.Sequential(nn.ReLU())), torch.jit.trace(nn.ReLU(), randn(1))]
    for module in modules:
        module.register_forward_pre_hook(doubling)
    monkeypatch.setattr(functional, "gelu", torch.no_grad()(lambda x: 3 * x))
    monkeypatch.setattr(functional, "silu", partial(lambda x, by: by * x, by=5))

    def probe():
        x = torch.ones(1, requires_grad=True)
        return [
            f(x).item() for f in (*modules, functional.gelu, functional.silu, nn.Identity())
        ], x.exp().grad_fn._saved_result.item()

    with (
        nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 7 * isinstance(module, nn.Identity)),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, torch.zeros_like),
    ):
        assert isolate(probe, timeout=60).value == probe() == ([2, 2, 3, 5, 8], 0)


@pytest.mark.slow
def test_a_model_of_transformers_arrives_with_its_own_attention_after_it_was_asked_for_hidden_states(monkeypatch):
    transformers = pytest.importorskip("transformers")

    def attention(module, query, key, value, *args, **kwargs):
        return value.transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", attention)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=9, **sizes))

    def probe():
        return model(torch.arange(4)[None], output_hidden_states=True).hidden_states[-1].detach()

    expected = probe()
    outcome = isolate(probe, timeout=120)
    assert outcome.value is not None, outcome.message
    torch.testing.assert_close(outcome.value, expected)


@pytest.mark.slow
def test_a_call_that_takes_another_path_in_the_fresh_process_is_refused_and_not_passed():
    if not can_fork_without_autograd():
        pytest.skip("needs a fork to compare with")
    weight = randn(3)
    fast = {id(weight)}
    with pytest.raises(ks.KernelscopeError, match=r"the call runs view \(test_sending.py"):
        layouts(lambda x: x.view(-1) if id(weight) in fast else x.reshape(-1), randn(3, 4))


@pytest.mark.slow
def test_a_traced_module_is_not_taken_for_another_call():
    assert layouts(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4))), randn(3, 4)).ok
