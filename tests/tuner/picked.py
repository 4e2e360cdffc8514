"""The calls whose picks are in saved/v1/released. Commit c81a725 wrote those by running this file."""

import torch

import kernelscope as ks
from kernelscope.measure import machine

BUDGET = "300KiB"


def healthy(x, chunk_size):
    return torch.cat([(part @ x.T).softmax(1) @ x for part in x.split(chunk_size)])


def mixing(x, chunk_size):
    return torch.cat([(part @ x.T).softmax(0) @ x for part in x.split(chunk_size)])


class Search:
    def __init__(self):
        self.bank = torch.randn(512, 8)

    def __call__(self, x, chunk_size):
        return torch.cat([(part @ self.bank.T).amax(1) for part in x.split(chunk_size)])


def tuner():
    return ks.tuner.ChunkSizeTuner(budget=BUDGET, cache="released")


def name_the_machine(set_attribute):
    set_attribute(machine, "cpu_name", lambda: "a CPU")
    set_attribute(torch, "__version__", "2.13.0")


if __name__ == "__main__":
    torch.set_num_threads(2)
    for fn in (healthy, mixing, Search()):
        made = tuner()
        name_the_machine(setattr)
        print(made.tune_chunk_size(fn, (torch.randn(512, 8),)))
