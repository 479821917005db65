"""Confidence intervals of success rates and of their paired differences."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import binomtest, bootstrap

RESAMPLE_COUNT = 10_000
RESAMPLE_BATCH_SIZE = 500
TIE_THRESHOLD = 0.02


@dataclass(frozen=True)
class BinomialEstimate:
    """`count` out of `episodes`, with the 95% Wilson interval from `low` to `high`."""

    count: int
    episodes: int
    low: float
    high: float

    @classmethod
    def from_flags(cls, flags: Sequence[bool]) -> BinomialEstimate:
        if len(flags) == 0:
            return cls(count=0, episodes=0, low=0.0, high=1.0)
        count = int(sum(flags))
        low, high = binomtest(count, len(flags)).proportion_ci(method="wilson")
        return cls(count=count, episodes=len(flags), low=float(low), high=float(high))

    @property
    def proportion(self) -> float:
        return self.count / self.episodes

    def format_interval(self, unit: str = "") -> str:
        """Format the proportion and its interval in percent, as in "80.0 [49.0, 94.3]"."""
        if not self.episodes:
            return "none"
        return f"{100 * self.proportion:.1f}{unit} [{100 * self.low:.1f}, {100 * self.high:.1f}]"

    def __str__(self) -> str:
        if not self.episodes:
            return "no episodes"
        return f"{self.format_interval('%')} ({self.count} of {self.episodes})"


@dataclass(frozen=True)
class PairedDifference:
    """The mean difference of two methods' success rates on the same cells, with the paper's 95% bootstrap interval."""

    mean: float
    low: float
    """NaN for a single cell, as is `high`."""
    high: float
    wins: int
    ties: int
    """The number of cells whose rates differ by less than `TIE_THRESHOLD`."""
    losses: int

    @classmethod
    def from_cells(cls, first: Sequence[float], second: Sequence[float]) -> PairedDifference:
        """Compute `first - second` from each cell's success rate. A cell may be a single episode."""
        # Rounding makes a difference of 1 in 50 equal TIE_THRESHOLD exactly.
        differences = (np.array(first, float) - np.array(second, float)).round(9)
        low, high = _compute_bootstrap_interval(differences)
        wins = int((differences >= TIE_THRESHOLD).sum())
        losses = int((differences <= -TIE_THRESHOLD).sum())
        ties = len(differences) - wins - losses
        return cls(mean=float(differences.mean()), low=low, high=high, wins=wins, ties=ties, losses=losses)

    def __str__(self) -> str:
        interval = "" if np.isnan(self.low) else f" [{100 * self.low:+z.1f}, {100 * self.high:+z.1f}]"
        return f"{100 * self.mean:+z.1f}{interval}, {self.wins}/{self.ties}/{self.losses}"


def _compute_bootstrap_interval(values: np.ndarray) -> tuple[float, float]:
    if len(values) == 1:
        return np.nan, np.nan
    if np.ptp(values) == 0:
        return float(values[0]), float(values[0])
    low, high = bootstrap(
        (values,),
        np.mean,
        n_resamples=RESAMPLE_COUNT,
        batch=RESAMPLE_BATCH_SIZE,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return float(low), float(high)
