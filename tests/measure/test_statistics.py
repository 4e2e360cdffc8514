import math
import random

import pytest

from kernelscope.measure.statistics import Ratio, paired_ratio, rounds_needed


@pytest.mark.parametrize("comparisons", [1, 7])
@pytest.mark.parametrize("rounds", [13, 20, 100, 1500])
def test_the_interval_is_the_narrowest_that_the_binomial_tail_allows(rounds, comparisons):
    ratio = paired_ratio(range(1, rounds + 1), [1] * rounds, comparisons)
    rank = round(ratio.low)
    outside = [2 * sum(math.comb(rounds, i) for i in range(k)) / 2**rounds for k in (rank, rank + 1)]
    assert outside[0] <= 0.002 / comparisons < outside[1]
    assert round(ratio.high) == rounds + 1 - rank


@pytest.mark.parametrize("comparisons", [1, 2, 30])
def test_too_few_rounds_decide_nothing_however_large_the_ratio(comparisons):
    enough = rounds_needed(comparisons)
    assert paired_ratio([9] * (enough - 1), [1] * (enough - 1), comparisons).verdict == "inconclusive"
    assert paired_ratio([9] * enough, [1] * enough, comparisons).verdict == "slower"


def test_the_interval_covers_the_truth_under_heavy_tails():
    rng = random.Random(0)
    ratios = [
        paired_ratio([1.5 * rng.paretovariate(1) for _ in range(30)], [rng.paretovariate(1) for _ in range(30)])
        for _ in range(2000)
    ]
    assert sum(not ratio.low <= 1.5 <= ratio.high for ratio in ratios) <= 10


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(0.97, 1.03, "same"), (1.05, 2, "slower"), (0.5, 0.95, "faster"), (1.01, 1.2, "inconclusive")],
)
def test_verdicts(low, high, verdict):
    assert Ratio((low + high) / 2, low, high).verdict == verdict
