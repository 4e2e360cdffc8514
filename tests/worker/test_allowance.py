import re

import pytest

from kernelscope.worker.runner import Allowance


@pytest.mark.parametrize("fractions", [(), (0.4,), (0.55, 0.2)])
def test_the_advised_max_seconds_gives_a_share_the_time_that_it_lacked(fractions):
    def share_of(seconds):
        allowance = Allowance(seconds)
        for fraction in fractions:
            allowance = allowance.share(fraction)
        return allowance

    advice = share_of(10).shortfall(needed=40)
    advised = int(re.search(r"Raise max_seconds to (\d+)", advice)[1])
    assert 40 <= share_of(advised).left - share_of(10).left <= 80
    assert ("other work shares" in advice) == bool(fractions)
