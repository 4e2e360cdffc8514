"""`ks.same` on rewrites that should be right: torch's own, attention in transformers, and an ONNX export.

    python benchmarks/same_references.py [PATTERN...]

A pattern, such as `refs.*`, `decomposition.*norm*`, `sdpa.*` or `onnx.*`, picks cases by name. The last needs onnx and
onnxruntime. Each error is run again in plain torch, on the input that it names. One that does not show there is false.
"""

import copy
import io
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from itertools import islice
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import kernelscope as ks
from kernelscope.call.subject import Subject
from kernelscope.engine.variant import Ref
from kernelscope.rewrite import findings
from kernelscope.rewrite.side import Side

Pair = tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]

# Of each operator's first samples, the one is taken whose input is nearest to this many elements.
SAMPLES, ELEMENTS = 8, 25

# These give no one answer: they draw numbers, leave memory unwritten, or read it by strides.
NO_ONE_ANSWER = ("*empty*", "*as_strided*", "*dropout*", "*.normal*", "*.cauchy", "*.exponential", "*.geometric")
NO_ONE_ANSWER += ("*.log_normal", "*.randn", "*.uniform", "*.bernoulli*", "*rrelu*", "*.rand*", "*resize*")

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
TRANSFORMERS = {
    "bert": SIZES | {"vocab_size": 99},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 99, "bos_token_id": 0, "eos_token_id": 0},
    "llama": SIZES | {"vocab_size": 99, "num_key_value_heads": 2},
    "mistral": SIZES | {"vocab_size": 99, "num_key_value_heads": 2, "sliding_window": 4},
    "vit": SIZES | {"image_size": 16, "patch_size": 4},
}


def of_its_tensors(reference: Callable[..., Any], candidate: Callable[..., Any], args: Any, kwargs: Any) -> Pair:
    leaves, structure = pytree.tree_flatten((args, kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    tensors = tuple(leaves[at].detach().clone() for at in places)
    settings = [None if at in places else leaf for at, leaf in enumerate(leaves)]

    def call(fn: Callable[..., Any], *tensors: Tensor) -> Any:
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = pytree.tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(settings)], structure)
        return fn(*args, **kwargs)

    return partial(call, reference), partial(call, candidate), tensors


def sample_of(info: Any) -> tuple[Any, Any] | None:
    torch.manual_seed(0)
    with suppress(Exception):
        dtype = next(filter(info.supported_dtypes("cpu").__contains__, (torch.float32, torch.int64, torch.complex64)))
        samples = [each for each in islice(info.sample_inputs("cpu", dtype), SAMPLES) if torch.is_tensor(each.input)]
        sample = min(
            (each for each in samples if each.input.numel() > 1), key=lambda each: abs(each.input.numel() - ELEMENTS)
        )
        return (sample.input, *sample.args), sample.kwargs
    return None


class Decomposed(TorchDispatchMode):
    """Gathers the ops that are run, and that have a decomposition other than a reference implementation."""

    def __init__(self) -> None:
        super().__init__()
        self.pairs: dict[str, Pair] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rewrite, kwargs = decomposition_table.get(op), kwargs or {}
        has_data = args and torch.is_tensor(args[0]) and args[0].numel() > 1 and args[0].dtype == torch.float32
        if has_data and getattr(rewrite, "__module__", "") == "torch._decomp.decompositions":
            name = f"decomposition.{op.overloadpacket.__name__}"
            self.pairs.setdefault(name, of_its_tensors(op, rewrite, args, kwargs))
        return op(*args, **kwargs)


def of_torch() -> Iterator[tuple[str, Callable[[], Pair]]]:
    from torch.testing._internal.common_methods_invocations import op_db, python_ref_db

    decomposed = Decomposed()
    for info in op_db:
        if info.name.startswith("nn.functional.") and (sample := sample_of(info)):
            with suppress(Exception), decomposed:
                info.op(*sample[0], **sample[1])
    yield from ((name, partial(tuple, pair)) for name, pair in decomposed.pairs.items())
    for info in python_ref_db:
        if not info.variant_test_name and (sample := sample_of(info)):
            yield info.name.lstrip("_"), partial(of_its_tensors, info.torch_opinfo.op, info.op, *sample)


def eager_and_sdpa(name: str) -> Pair:
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(name, initializer_range=0.2, **TRANSFORMERS[name])
    eager, sdpa = (
        AutoModel.from_config(copy.deepcopy(config), attn_implementation=kind).eval() for kind in ("eager", "sdpa")
    )
    sdpa.load_state_dict(eager.state_dict())
    if name == "vit":
        return eager, sdpa, (torch.randn(2, 3, 16, 16),)
    ids, mask = torch.randint(3, 99, (3, 10)), (torch.arange(10) < torch.tensor([[10], [7], [4]])).long()
    return eager, sdpa, (ids, None, mask) if name == "gpt2" else (ids, mask)


def resnet_and_its_export() -> Pair:
    import onnxruntime
    from transformers import AutoModelForImageClassification

    onnxruntime.disable_telemetry_events()
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=False).eval()
    image, file = torch.randn(1, 3, 224, 224), io.BytesIO()
    torch.onnx.export(model, (image,), file, input_names=["image"], dynamic_axes={"image": [0]}, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    return model, lambda image: session.run(None, {"image": image.detach().numpy()}), (image,)


def cases(patterns: list[str]) -> Iterator[tuple[str, Callable[[], Pair]]]:
    if not all(pattern.startswith(("sdpa", "onnx")) for pattern in patterns):
        yield from (each for each in of_torch() if not any(fnmatch(each[0], other) for other in NO_ONE_ANSWER))
    yield from ((f"sdpa.{name}", partial(eager_and_sdpa, name)) for name in TRANSFORMERS)
    yield "onnx.resnet-50", resnet_and_its_export


@contextmanager
def failing_inputs() -> Iterator[list[tuple[Subject, Side]]]:
    """Gathers the variant behind each fault."""
    found, of_group = [], findings.of_group

    def noting(check: Any, group: Any) -> Any:
        if group.showing[0].verdict.status != "refuses":
            found.append((check.subject, group.showing[0].variant))
        return of_group(check, group)

    with mock.patch.object(findings, "of_group", noting):
        yield found


def run_plainly(fn: Callable[..., Any], subject: Subject, side: Side, with_gradients: bool) -> dict[str, Any]:
    """Nothing of ours is used but the input's values and strides, and which tensors can have a gradient."""
    args = []
    for operand in subject.arguments:
        values = side.of(operand)
        place = side.place(Ref("tensor", operand.path), values.shape)
        laid_out = torch.empty_strided(values.shape, place.strides if place else values.stride(), dtype=values.dtype)
        args.append(laid_out.copy_(values))
        args[-1].requires_grad_(with_gradients and operand.path in subject.behavior.differentiated)
    outputs = pytree.tree_leaves(fn(*args))
    if not with_gradients:
        addresses = [each.untyped_storage().data_ptr() for each in args]
        views = [torch.is_tensor(each) and each.untyped_storage().data_ptr() in addresses for each in outputs]
        return {"outputs": outputs, "arguments": args, "views": views}
    torch.manual_seed(0)
    sources = [each for each in outputs if getattr(each, "requires_grad", False)]
    torch.autograd.backward(sources, [torch.randn(each.shape).to(each.dtype) for each in sources])
    return {"gradients": [torch.zeros_like(each) if each.grad is None else each.grad for each in args]}


def plain_difference(pair: Pair, subject: Subject, side: Side) -> str:
    """By `assert_close`, whose absolute tolerance would hide any error in tiny values."""
    for with_gradients in (False, True):
        with suppress(RuntimeError):  # the reference has no gradient
            expected = run_plainly(pair[0], subject, side, with_gradients)
            tensors = [each.detach() for each in pytree.tree_leaves(expected) if torch.is_tensor(each) and each.numel()]
            size = min(
                1, *(float(each.abs().nan_to_num(0, 0).max()) or 1 for each in tensors if each.dtype != torch.bool)
            )
            eps = max(torch.finfo(each.dtype).eps for each in tensors if each.is_floating_point())
            try:
                found = run_plainly(pair[1], subject, side, with_gradients)
                torch.testing.assert_close(found, expected, rtol=max(1e-5, 2 * eps), atol=1e-5 * size, equal_nan=True)
            except Exception as error:
                return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return ""


def main(patterns: list[str]) -> None:
    os.environ["KERNELSCOPE_NO_PROGRESS"] = "1"
    warnings.simplefilter("ignore")
    counts = Counter[str]()
    for name, build in cases(patterns):
        if any(fnmatch(name, pattern) for pattern in patterns):
            torch.manual_seed(0)
            pair, start, is_torchs = build(), time.perf_counter(), not name.startswith(("sdpa", "onnx"))
            try:
                with failing_inputs() as failing:
                    result = ks.same(*pair, max_seconds=600)
            except ks.KernelscopeError as error:
                print(f"{name}: refused: {error}")
                counts["refused"] += 1
                continue
            differences = [plain_difference(pair, *each) if is_torchs else "" for each in failing]
            outcome = result.details.get("verdict", "NOT CHECKED")
            outcome += "" if outcome != "WRONG" else ", confirmed" if differences and all(differences) else ", FALSE"
            counts[f"{name.partition('.')[0]}: {outcome}"] += 1
            print(f"{name}: {outcome}, {time.perf_counter() - start:.1f} s", flush=True)
            lines = [each.summary for each in result.findings if each.severity != "note"]
            lines += [f"in plain torch: {each or 'no difference'}" for each in differences]
            for line in [*lines, *(str(item) for item in result.untested if item.essential)]:
                print(f"    {line}", flush=True)
    print(*(f"{count:4} {outcome}" for outcome, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or ["*"])
