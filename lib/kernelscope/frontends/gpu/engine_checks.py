"""Whether the engine and the tuner do their work on a GPU. Each check plants something, and sees that it is found."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from kernelscope.api.check import check, check_layouts
from kernelscope.measure.compare import compare
from kernelscope.measure.devices import gpu
from kernelscope.quantities import format_bytes
from kernelscope.results.result import Result
from kernelscope.tuner.drop_in import ChunkSizeTuner
from kernelscope.tuner.tune import tune_chunks

# A fresh worker takes seconds to start on a GPU, and each planted crash needs several.
MAX_SECONDS = 600

WORKSPACE_BYTES = 32 * 2**20

_workspaces: list[Tensor] = []


def _times_the_kernels(device: torch.device) -> str | None:
    """Launching the two takes equally long. The last GPU is not the current one, if there are several."""
    last = torch.device(device.type, gpu().device_count() - 1)
    small, large = (torch.rand(side, side, device=last) for side in (256, 2048))
    ratio = compare({"small": partial(torch.mm, small, small), "large": partial(torch.mm, large, large)}).rows[1][
        "ratio"
    ]
    return None if ratio > 3 else f"on {last}, a product with 512 times the work took {ratio:.2g} times as long"


def _reads_outside_if_transposed(x: Tensor) -> Tensor:
    return x.flatten()[torch.arange(2, device=x.device) + (x.numel() if x.stride() == (1, 3) else 0)]


def _finds_a_fault(device: torch.device) -> str | None:
    x = torch.rand(3, 4, device=device)
    result = check_layouts(_reads_outside_if_transposed, (x,), timing=False, max_seconds=MAX_SECONDS)
    found = [(finding.kind, finding.data["layouts"], finding.data["op"]) for finding in result.findings]
    return None if found == [("crash", ["transposed"], "getitem")] else f"it found {found}. {result.headline}"


def _within(model: nn.Module, limit: int, x: Tensor) -> Tensor:
    if (held := gpu().memory_allocated(x.device)) > limit:
        raise RuntimeError(f"the worker holds {format_bytes(held)}")
    for _ in range(4):
        x = model(x)
    return x


def _holds_one_copy(device: torch.device) -> str | None:
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))).to(device).requires_grad_(False)
    limit = int(1.5 * sum(weight.nbytes for weight in model.parameters()))
    x = torch.rand(2, 1024, device=device)
    result = check_layouts(partial(_within, model, limit), (x,), timing=False, max_seconds=MAX_SECONDS)
    return None if result.ok else str(result)


def _training_step(device: torch.device, hook: Callable[[Tensor, Tensor], Tensor]) -> Result:
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.2)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x: Tensor) -> None:
        output = model(x)
        output.register_hook(partial(hook, x))
        (output * output.detach().cumsum(1)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(x := torch.rand(2, 3, 8, 8, device=device))
    return check(step, (x,), skip="compile", max_seconds=MAX_SECONDS)


def _passes_a_healthy_step(device: torch.device) -> str | None:
    result = _training_step(device, lambda x, gradient: gradient)
    return None if result.ok else str(result)


def _finds_a_wrong_gradient(device: torch.device) -> str | None:
    result = _training_step(device, lambda x, gradient: gradient if x.is_contiguous() else gradient.flip(1))
    return None if any(finding.kind == "wrong" for finding in result.findings) else result.headline


def _needs_tf32(x: Tensor) -> Tensor:
    if torch.get_float32_matmul_precision() != "high":
        raise RuntimeError("TF32 is off in the worker")
    return x + 1


def _sends_the_switches(device: torch.device) -> str | None:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        result = check_layouts(_needs_tf32, (torch.rand(4, device=device),), timing=False)
    finally:
        torch.set_float32_matmul_precision(before)
    return None if result.ok else str(result)


def _keep_a_workspace(device: torch.device) -> None:
    """As cuBLAS does. By now that has its own, so here is another."""
    if not _workspaces:
        _workspaces.append(torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device))


class _Library:
    """The tuner puts back what a function refers to by name, but not what lies behind a static method."""

    first_use = staticmethod(_keep_a_workspace)


def _row_sums(x: Tensor, chunk_size: int) -> Tensor:
    _Library.first_use(x.device)
    return torch.cat([(part @ x.T).sum(1) for part in x.split(chunk_size)])


def _warms_up(device: torch.device) -> str | None:
    """A chunk's product takes 4 KiB a row, so 64 rows fit in 400 KiB and 128 do not."""
    try:
        size = tune_chunks(
            _row_sums, (torch.rand(1024, 8, device=device),), budget="400KiB", objective="largest"
        ).chunk_size
    finally:
        _workspaces.clear()
    return None if size == 64 else f"it picked {size}, and not 64"


def _runs_out_above_64(x: Tensor, chunk_size: int) -> Tensor:
    return x.new_empty(2**58 if chunk_size > 64 else 1)


def _knows_out_of_memory(device: torch.device) -> str | None:
    size = ChunkSizeTuner().tune_chunk_size(_runs_out_above_64, (torch.rand(4, device=device),))
    return None if size == 64 else f"it picked {size}, and not 64"


CHECKS: dict[str, Callable[[torch.device], str | None]] = {
    "timing waits for the tensors' own GPU": _times_the_kernels,
    "a fault on the GPU is a crash, in its own layout and op": _finds_a_fault,
    "a worker holds one copy of the model": _holds_one_copy,
    "a healthy training step passes": _passes_a_healthy_step,
    "a wrong gradient in a training step is found": _finds_a_wrong_gradient,
    "TF32 reaches the worker": _sends_the_switches,
    "the tuner leaves a workspace out of its peaks": _warms_up,
    "the tuner steps down when the GPU runs out": _knows_out_of_memory,
}
