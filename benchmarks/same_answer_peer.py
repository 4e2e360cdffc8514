"""pytest-torch on the models and planted faults of same_answer.py, with its default tolerances.

Run it with the peer installed outside the project:

    pip install --no-deps --target FOLDER pytest-torch==1.1.1
    PYTHONPATH=FOLDER python benchmarks/same_answer_peer.py [CHECK...] [MODEL...] [healthy | planted]
"""

import sys
import time
from collections.abc import Callable

import pytest_torch as peer
import torch
from same_answer import Model, build, main


def _batch(model: Model) -> None:
    peer.assert_batch_invariant(model.module, model.kwargs)
    if "attention_mask" in model.kwargs:
        peer.assert_padding_invariant(model.module, model.kwargs)
        peer.assert_mask_invariant(model.module, model.kwargs)


def _precision(model: Model) -> None:
    halves = torch.float16, torch.bfloat16
    peer.check_inference_contract(model.module, model.kwargs, checks=["dtype_parity"], dtypes=halves)
    for dtype in halves:
        peer.assert_autocast_parity(model.module, model.kwargs, dtype=dtype)


ASSERTIONS: dict[str, Callable[[Model], object]] = {
    "batch": _batch,
    "precision": _precision,
    "repeat": lambda model: peer.assert_deterministic(model.module, model.kwargs),
    "compile": lambda model: peer.assert_compile_parity(model.module, model.kwargs),
}


def run(check: str, name: str, *, planted: bool) -> bool:
    model, start, alarm = build(check, name, planted=planted), time.perf_counter(), ""
    model.module.config.use_cache = False  # it cannot compare a cache object
    torch.compiler.reset()
    try:
        ASSERTIONS[check](model)
    except AssertionError as failure:
        alarm = " ".join(str(failure).split())
    is_right, state = bool(alarm) == planted, "planted" if planted else "healthy"
    named = "names the module" if model.victim in alarm else "names no module"
    took = f"{time.perf_counter() - start:.0f} s"
    print("right" if is_right else "WRONG", check, name, state, took, named, alarm[:300], sep=" | ", flush=True)
    return is_right


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], run))
