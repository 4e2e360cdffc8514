import pytest
import torch

import kernelscope as ks
from kernelscope.measure.memory import free_bytes, is_out_of_memory, peak_memory, recorded_events

MIB = 2**20


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8)


def test_the_peak_is_the_most_held_at_once_and_leaves_out_earlier_blocks():
    with peak_memory():
        earlier = block(50)
    with peak_memory() as usage:
        del earlier
        kept = block(3)
        for _ in range(5):
            block(4)
        del kept
        block(6)
    assert usage.peak == 7 * MIB


def test_a_copy_made_and_freed_inside_an_op_counts():
    strided = torch.rand(512, 1024)[:, ::2]
    with peak_memory() as usage:
        output = strided.softmax(-1)
    assert usage.peak == output.nbytes + 512 * 512 * 4


def test_the_peak_survives_an_exception_and_the_profiler_is_quiet_and_stopped(capfd):
    def fail():
        block(2)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), peak_memory() as usage:
        fail()
    assert usage.peak == 2 * MIB
    assert not torch.autograd._profiler_enabled()
    assert capfd.readouterr() == ("", "")


def test_raw_events_show_the_ops_inside_an_op():
    x = torch.rand(4, 6).T
    with recorded_events(shapes=True) as roots:
        x.reshape(-1)
    assert [event.name for event in roots if event.children] == ["aten::reshape"]
    assert "aten::clone" in [child.name for child in roots[0].children]


def test_a_running_profiler_is_left_running():
    with torch.profiler.profile():
        with pytest.raises(ks.KernelscopeError, match="already running"), peak_memory():
            pass
        assert torch.autograd._profiler_enabled()


def test_cuda_figures_are_relative_to_what_was_held(monkeypatch):
    figures = {"memory_allocated": 100, "max_memory_allocated": 170, "memory_reserved": 130, "mem_get_info": (500, 900)}
    for name, value in {**figures, "reset_peak_memory_stats": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    with peak_memory(torch.device("cuda")) as usage:
        pass
    assert (usage.peak, free_bytes(torch.device("cuda"))) == (70, 530)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("cuFFT error: CUFFT_ALLOC_FAILED", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("CUDA driver error: out of memory", True),
        ("ncclUnhandledCudaError: Cuda failure 2 'out of memory'", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", False),
        ("CUDA error: an illegal memory access was encountered", False),
        ("index 5 is out of memory bank 2", False),
    ],
)
def test_each_librarys_failed_allocation_is_known(text, expected):
    assert is_out_of_memory(RuntimeError(text)) == expected


def test_blocks_too_large_for_triton_count_as_out_of_memory():
    errors = pytest.importorskip("triton.runtime.errors")
    assert is_out_of_memory(errors.OutOfResources(300_000, 232_448, "shared memory"))
