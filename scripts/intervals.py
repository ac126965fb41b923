"""A 95% interval for cases that come in groups, such as questions on one document, and so are not independent."""

import math

MIN_GROUPS = 4
# Of the 97.5% quantile of Student's t, as a series in one over the degrees of freedom.
T_TERMS = [1.959964, 2.372271, 2.822499, 2.555850, 1.589534]


def difference_interval(groups: list[list[int]]) -> tuple[float, float] | None:
    """Of the mean of paired differences, each -1, 0 or 1. With fewer than four groups there is none.

    It is Student's interval over whole groups. As in that of Agresti and Min, the variance of one case won and one lost
    is added, so that it keeps its coverage where the two sides seldom differ.
    """
    count, cases = len(groups), sum(map(len, groups))
    if count < MIN_GROUPS:
        return None
    mean = sum(map(sum, groups)) / cases
    spread = sum((sum(group) - mean * len(group)) ** 2 for group in groups) * count / (count - 1)
    t = sum(term / (count - 1) ** power for power, term in enumerate(T_TERMS))
    margin = t * math.sqrt(spread + 2) / cases
    return max(mean - margin, -1), min(mean + margin, 1)
