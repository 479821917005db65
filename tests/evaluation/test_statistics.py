"""Confidence intervals and paired differences."""

import numpy as np
import pytest

from imwm_agents.evaluation.statistics import BinomialEstimate, PairedDifference


@pytest.mark.parametrize(
    ("flags", "expected"), [([True] * 8 + [False] * 2, "80.0% [49.0, 94.3] (8 of 10)"), ([], "no episodes")]
)
def test_binomial_estimate_formats_wilson_interval(flags, expected):
    assert str(BinomialEstimate.from_flags(flags)) == expected


def test_paired_difference_matches_exhaustive_bootstrap():
    first = np.array([50, 47, 46, 40, 29]) / 50
    second = np.array([45, 46, 46, 41, 28]) / 50
    difference = PairedDifference.from_cells(first, second)
    assert (difference.wins, difference.ties, difference.losses) == (3, 1, 1)
    assert difference.mean == pytest.approx(0.024)
    resample_means = np.mean(np.meshgrid(*[first - second] * 5), axis=0)
    assert (difference.low, difference.high) == pytest.approx(np.percentile(resample_means, [2.5, 97.5]), abs=0.005)


@pytest.mark.parametrize(
    ("first", "second", "expected"), [([1, 1], [1, 1], "+0.0 [+0.0, +0.0], 0/2/0"), ([1], [0.5], "+50.0, 1/0/0")]
)
def test_paired_difference_without_variance_has_degenerate_interval(first, second, expected):
    assert str(PairedDifference.from_cells(first, second)) == expected


def test_paired_difference_formats_rounding_error_as_positive_zero():
    assert str(PairedDifference(-1e-18, -1e-18, -1e-18, 1, 0, 1)) == "+0.0 [+0.0, +0.0], 1/0/1"
