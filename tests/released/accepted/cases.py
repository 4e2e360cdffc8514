"""One fault for each check. The release c81a725 wrote accepted.toml from these, with --update-accepted."""

import torch
from torch import nn


class Flattens(nn.Module):
    def forward(self, x):
        return x.view(-1)


def raises_when_transposed():
    return nn.Sequential(nn.Identity(), Flattens()), (torch.randn(3, 4),)


def wrong_when_transposed():
    return lambda x: x.as_strided((3, 4), (4, 1)) * 2, (torch.randn(3, 4),)


def wrong_as_given():
    return lambda x: x.as_strided((3, 4), (4, 1)) * 2, (torch.randn(4, 3).T,)


def loses_a_dimension_when_empty():
    return lambda x: x * 2 if x.numel() else x.new_zeros(0), (torch.randn(3, 4),)


def mixes_samples():
    return lambda x: x - x.mean(0), (torch.randn(4, 5),)


def overflows():
    return lambda x: (x + 20).exp().log(), (torch.randn(4, 5),)


def differs_on_threads():
    return lambda x: x * 1 if torch.get_num_threads() == 1 else x.flip(-1), (torch.randn(4, 5),)
