"""A fault on an empty input as plain torch that raises, given `fn`, `args` and `kwargs`."""

from kernelscope.calls.tensors import is_inexact
from kernelscope.checks.empty.variants import Emptied, Sizes
from kernelscope.engine import repro as plain
from kernelscope.engine.observation import Observation
from kernelscope.engine.observe import FILLS
from kernelscope.engine.search import Tried
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import Verdict
from kernelscope.measure.heap import M_PERTURB

RUN = "attempt(True)"

UNWRITTEN = f"""\
import ctypes
results = []
for byte in {FILLS}:
    ctypes.CDLL(None).mallopt({M_PERTURB}, byte ^ 255)  # glibc fills new memory with this byte
    results.append({RUN})
    torch.use_deterministic_algorithms(not results[1:], warn_only=True)  # and this fills torch.empty
ctypes.CDLL(None).mallopt({M_PERTURB}, 0)
torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)"""


def _backward(seen: Observation) -> list[str]:
    # Plain containers may hold fewer items for an empty input, so they are searched. An object's fields are named.
    sources = [ref.path for ref in seen.incoming]
    outputs = f"[{', '.join(sources)}]" if any("." in path for path in sources) else "tree_leaves(output)"
    return [
        f"ys = [y.to_dense() for y in {outputs} if torch.is_tensor(y) and y.requires_grad]",
        "torch.autograd.backward(ys, [*map(torch.ones_like, ys)])",
    ]


def _check(verdict: Verdict) -> str:
    if verdict.why == "unwritten":
        return UNWRITTEN
    if verdict.why == "shape" and isinstance(verdict.evidence, tuple):
        lengths = (f"*got.shape[{dim}:{dim + 1}]" if n is None else str(n) for dim, n in enumerate(verdict.evidence))
        return f"got = {RUN}\nassert list(got.shape) == [{', '.join(lengths)}], got.shape"
    if verdict.why == "dtype":
        return f"got = {RUN}\nassert got.dtype == {verdict.evidence}, got.dtype"
    if verdict.why == "nan" or verdict.status == "undefined":
        return f"got = {RUN}\nassert got.isfinite().all(), got"
    if verdict.why == "value" and verdict.evidence is None:
        return f"got = {RUN}\nassert not got.any(), got"
    if verdict.why == "value":
        return f"torch.testing.assert_close({RUN}, attempt(False), check_dtype=False)"
    return RUN


def repro(sizes: Sizes, tried: Tried[Emptied], seen: Observation) -> str | None:
    """None if it would have to reach a tensor that has no name."""
    subject, verdict, axes = sizes.subject, tried.verdict, tried.variant.cut.axes
    where = next((difference.ref for difference in verdict.differences), None)
    if not plain.can_reach(subject, [Ref("tensor", axis.path) for axis in axes]):
        return None
    body = ["if empty:", *(f"    {path}.data = {path}.data.narrow({dim}, 0, 0).clone()" for path, dim in axes)]
    if verdict.why == "value" and verdict.evidence is not None:
        paths = list(dict.fromkeys(axis.path for axis in axes))
        filled = [path for path in paths if is_inexact(subject.operands[path].values)] or paths
        body.append("else:  # rows that change nothing")
        body += [f"    {path}.data = torch.full_like({path}, {verdict.evidence})" for path in filled]
    body += [f"{path}.data = {path}.new_empty(0)" for path in sorted(sizes.usual.outs)]
    body += plain.call_lines(subject, differentiated=verdict.backward)
    if verdict.backward:
        body += _backward(seen)
    if where and verdict.why == "missing":
        body.append(f"assert output is not None and {where.path} is not None")
    elif where:
        body.append(f"return {plain.expression(where)}")
    return plain.script(subject, "empty, ", body, _check(verdict))
