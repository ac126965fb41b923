"""The interval that the measuring scripts print covers what it says, by seeded simulation."""

import random
import runpy
from pathlib import Path

import pytest

difference_interval = runpy.run_path(str(Path(__file__).parent.parent / "scripts/intervals.py"))["difference_interval"]
TRIALS = 2000


@pytest.mark.parametrize("documents", [4, 6, 20])
@pytest.mark.parametrize(("won", "lost"), [(0.1, 0.1), (0.05, 0.4), (0.0, 0.03)])
def test_the_interval_of_a_difference_covers_95_percent(documents: int, won: float, lost: float) -> None:
    rng = random.Random(1)

    def document() -> list[int]:
        """Some documents lose twice the average share of their cases, and others none."""
        own_lost = rng.uniform(0, 2 * lost)
        return rng.choices([1, -1, 0], [won, own_lost, 1 - won - own_lost], k=rng.randint(6, 12))

    intervals = [difference_interval([document() for _ in range(documents)]) for _ in range(TRIALS)]
    assert sum(low <= won - lost <= high for low, high in intervals) / TRIALS > 0.935


def test_the_interval_is_that_of_a_count_by_hand() -> None:
    # The groups are 1, -1, 0 and 0 from their mean, so the variance is (2 * 4 / 3 + 2) / 40**2, and t is 3.182.
    groups = [[1] * won + [0] * (10 - won) for won in (3, 1, 2, 2)]
    assert difference_interval(groups) == pytest.approx((0.2 - 0.1718, 0.2 + 0.1718), abs=5e-4)
    assert difference_interval(groups[:3]) is None
