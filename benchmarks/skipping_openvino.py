"""index_select, KVCache and the executor against OpenVINO's Gather and Concat on CPU. Needs `pip install openvino`."""

import random
import sys

import torch
from torch import Tensor

import kernelscope as ks
from kernelscope.examples.empty_tensors.executor import Executor

sys.modules["openvino_telemetry"] = None  # it would report this run to its makers

import openvino
from openvino import opset13 as ops


def decode(past: Tensor, beams: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
    present = torch.cat([past.index_select(0, beams), token], 1)
    return present * 1, present


def main() -> None:
    past, token = (ops.parameter([-1, -1, 3], openvino.Type.f32) for _ in range(2))
    beams = ops.parameter([-1], openvino.Type.i64)
    gathered = ops.gather(past, beams, 0)
    model = openvino.Model([gathered, ops.concat([gathered, token], 1)], [past, beams, token])
    theirs = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    rng, steps, identities, empties = random.Random(0), 0, 0, 0
    for _ in range(50):
        state = torch.empty(rng.randint(1, 4), 0, 3)
        cache, executor = ks.kernels.KVCache(), Executor(decode, state={"past": state})
        cache.append(state, state)
        for _ in range(10):
            rows = range(len(state))
            choices = (rows, rng.sample(rows, len(rows)), rng.choices(rows, k=rng.randint(1, 5)))
            index = torch.tensor(list(rng.choice(choices)))
            step = torch.randn(len(index), rng.choice([0, 1, 1, 3]), 3)
            selected, present = map(torch.tensor, theirs([state.numpy(), index.numpy(), step.numpy()]).to_tuple())
            cache.reorder(index)
            assert ks.kernels.index_select(state, 0, index).equal(selected)
            assert cache.append(step, step)[0].equal(present)
            assert executor(index, step).equal(present)
            steps, identities = steps + 1, identities + (index.tolist() == list(rows))
            empties += not (state.numel() and step.numel())
            state = present
    print(f"Equal to OpenVINO {openvino.__version__} in {steps} steps: {identities} identities, {empties} with empty.")


if __name__ == "__main__":
    main()
