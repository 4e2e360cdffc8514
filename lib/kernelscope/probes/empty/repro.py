"""A fault on an empty input as plain torch that raises, given `fn`, `args` and `kwargs`."""

from kernelscope.measure.heap import M_PERTURB
from kernelscope.probes.empty.search import Tried
from kernelscope.probes.empty.trial import Subject
from kernelscope.probes.empty.values import FILLS
from kernelscope.probes.layouts.repro import FRESH
from kernelscope.probes.layouts.trial import GRADIENT, is_inexact

RUN = "run(*fresh())"

UNWRITTEN = f"""\
import ctypes
results = []
for byte in {FILLS}:
    ctypes.CDLL(None).mallopt({M_PERTURB}, byte ^ 255)  # glibc fills new memory with this byte
    results.append({RUN}.clone())
    torch.use_deterministic_algorithms(not results[1:], warn_only=True)  # and this fills torch.empty
ctypes.CDLL(None).mallopt({M_PERTURB}, 0)
torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)"""


def _call(subject: Subject, tried: Tried) -> list[str]:
    if not tried.backward:
        return ["output = fn(*args, **kwargs)"]
    arguments = [slot.name for slot in subject.arguments if slot.name in subject.differentiated]
    lines = [f"{name}.requires_grad_()" for name in arguments]
    call = "fn(*args, **kwargs)"
    if written := [name for name in arguments if name in subject.written]:
        lines.append(f"twins = {{id(t): t.clone() for t in [{', '.join(written)}]}}  # a leaf cannot be written to")
        lines.append("a, k = tree_map(lambda t: twins.get(id(t), t), (args, kwargs))")
        call = "fn(*a, **k)"
    # Plain containers may hold fewer items for an empty input, so they are searched. An object's fields are named.
    outputs = (
        f"[{', '.join(subject.sources)}]" if any("." in name for name in subject.sources) else "tree_leaves(output)"
    )
    where = tried.verdict.where
    inputs = [where.removeprefix(GRADIENT)] if where else list(subject.differentiated)
    return [
        *lines,
        f"output = {call}",
        f"ys = [y.to_dense() for y in {outputs} if torch.is_tensor(y) and y.requires_grad]",
        f"gradients = torch.autograd.grad(ys, [{', '.join(inputs)}], [*map(torch.ones_like, ys)], allow_unused=True)",
    ]


def _check(tried: Tried) -> str:
    verdict = tried.verdict
    if verdict.fault == "unwritten":
        return UNWRITTEN
    if verdict.fault == "shape" and isinstance(verdict.expected, tuple):
        lengths = (f"*got.shape[{dim}:{dim + 1}]" if n is None else str(n) for dim, n in enumerate(verdict.expected))
        expected = ", ".join(lengths)
        return f"got = {RUN}\nassert list(got.shape) == [{expected}], got.shape"
    if verdict.fault == "dtype":
        return f"got = {RUN}\nassert got.dtype == {verdict.expected}, got.dtype"
    if verdict.fault == "nan":
        return f"got = {RUN}\nassert got.isfinite().all(), got"
    if verdict.fault == "value" and verdict.expected is None:
        return f"got = {RUN}\nassert not got.any(), got"
    if verdict.fault == "value":
        return f"torch.testing.assert_close({RUN}, run(*fresh(), empty=False), check_dtype=False)"
    return RUN


def repro(subject: Subject, tried: Tried) -> str:
    verdict, axes = tried.verdict, tried.dimension.axes
    lines = [f"{name}.data = {name}.data.narrow({dim}, 0, 0).clone()" for name, dim in axes]
    head = "def run(fn, args, kwargs):"
    if verdict.fault == "value" and verdict.expected is not None:
        tensors, head = subject.tensors(), "def run(fn, args, kwargs, empty=True):"
        filled = [name for name, _ in axes if is_inexact(tensors[name])] or [name for name, _ in axes]
        fills = [f"    {name}.data = torch.full_like({name}, {verdict.expected})" for name in dict.fromkeys(filled)]
        lines = ["if empty:", *(f"    {line}" for line in lines), "else:  # rows that change nothing", *fills]
    lines += [f"{name}.data = {name}.new_empty(0)" for name in sorted(subject.resized)]
    lines += ["torch.manual_seed(0)"] * (verdict.fault in ("unwritten", "value")) + _call(subject, tried)
    if verdict.fault == "missing":
        lines.append(f"assert output is not None and {verdict.where} is not None")
    elif verdict.where:
        lines.append("return gradients[0].to_dense()" if tried.backward else f"return torch.as_tensor({verdict.where})")
    return "\n    ".join([f"{FRESH}\n\n{head}", *lines]) + f"\n\n{_check(tried)}"
