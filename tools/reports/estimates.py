"""Statistics across seeds and across benchmarks. NaN marks a value that cannot be computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from .labels import Benchmark, Method, list_methods
from .runs import Run

EXPERT_LEVEL = 95  # % of expert
SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 2000
MAX_REPEATS = 20  # Bounds the memory of compute_iqm, and its error in a benchmark's weight to 2.5%.


class Estimate(NamedTuple):
    """A value and its 95% confidence interval, as floats or as arrays."""

    value: Any
    low: Any
    high: Any


class Aggregate(NamedTuple):
    """Each method's scores on the benchmarks that all methods share."""

    metric: str
    benchmark_names: list[str]
    scores: dict[Method, list[np.ndarray]]  # one array of seeds per benchmark
    iqms: dict[Method, Estimate]


def get_scores(runs: list[Run], metric: str) -> np.ndarray:
    return np.array([run.get_score(metric) for run in runs], float)


def estimate_mean(samples: np.ndarray) -> Estimate:
    """Return the mean along the first axis with Student's t interval, which needs two samples."""
    mean, count = samples.mean(0), len(samples)
    if count < 2:
        return Estimate(mean, mean * math.nan, mean * math.nan)
    margin = special.stdtrit(count - 1, 0.975) * samples.std(0, ddof=1) / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin)


def align_curves(runs: list[Run], metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps that all runs cover, and the values interpolated there, with shape (runs, steps)."""
    curves = [run.get_curve(metric) for run in runs]
    if not all(curves):
        return np.empty(0), np.empty((len(runs), 0))
    first_step = max(min(curve) for curve in curves)  # A resumed run has no points from while evaluation was off.
    steps = np.array(sorted({step for curve in curves for step in curve if step >= first_step}))
    values = np.array([np.interp(steps, list(curve), list(curve.values())) for curve in curves])
    is_defined = np.isfinite(values).all(0)
    return steps[is_defined], values[:, is_defined]


def compute_steps_to_expert(curve: dict[int, float]) -> float:
    """Return the first step from which a normalized curve stays at EXPERT_LEVEL or above."""
    last_step_below = max((step for step, score in curve.items() if not score >= EXPERT_LEVEL), default=-1)
    return min((step for step in curve if step > last_step_below), default=math.nan)


def summarize_runs(runs: list[Run]) -> dict[str, float]:
    """Return one row of results.csv."""
    returns = get_scores(runs, "return")
    mean = estimate_mean(returns)
    within_run_variance = np.mean([run.result["return_std"] ** 2 for run in runs])
    episode_std = math.sqrt(within_run_variance + returns.var())
    steps_to_expert = [compute_steps_to_expert(run.get_curve("normalized")) for run in runs]
    percent = get_scores(runs, "normalized").mean()
    return {
        "seeds": len(runs),
        "return_mean": mean.value,
        "return_std": episode_std,
        "cv": episode_std / abs(mean.value) if mean.value else math.nan,
        "percent_of_expert": percent,
        "ci95_low": mean.low,
        "ci95_high": mean.high,
        "seeds_at_expert": math.nan if math.isnan(percent) else np.isfinite(steps_to_expert).sum(),
        "steps_to_expert": float(np.mean(steps_to_expert)),
        "seconds": np.mean([run.result["seconds"] for run in runs]),
        "success_rate": get_scores(runs, "success").mean() / 100,
        "eval_episodes": runs[0].configuration.protocol.episode_count,
    }


def compute_welch_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Welch's one-sided test that the mean of first is below the mean of second."""
    if np.ptp(first) == np.ptp(second) == 0:
        return float(first[0] >= second[0])
    moments = [moment for sample in (first, second) for moment in (sample.mean(), sample.std(ddof=1), len(sample))]
    return stats.ttest_ind_from_stats(*moments, equal_var=False, alternative="less").pvalue


def describe_critical_zone(returns_by_count: dict[int, np.ndarray]) -> str:
    """Test whether a trajectory count has a lower return than both of its neighbors, with Bonferroni's correction."""
    counts, returns = list(returns_by_count), list(returns_by_count.values())
    indices = [index for index in range(1, len(counts) - 1) if min(map(len, returns[index - 1 : index + 2])) > 1]
    if not indices:
        return "not tested: it needs three neighboring trajectory counts with two seeds each"
    dips = []
    for index in indices:
        p_value = len(indices) * max(compute_welch_p_value(returns[index], returns[index + side]) for side in (-1, 1))
        if p_value < SIGNIFICANCE_LEVEL:
            dips.append(f"{counts[index]} trajectories (p = {p_value:.2g})")
    if dips:
        return f"a dip at {' and '.join(dips)}"
    return f"no dip beyond seed noise at {', '.join(str(counts[index]) for index in indices)}"


def compute_iqm(strata: Sequence[np.ndarray]) -> np.ndarray:
    """Return the interquartile mean along the last axis. Strata with fewer seeds are repeated, for equal weights."""
    sizes = [stratum.shape[-1] for stratum in strata]
    common_size = min(math.lcm(*sizes), MAX_REPEATS * max(sizes))
    repeated = [np.repeat(stratum, round(common_size / stratum.shape[-1]), axis=-1) for stratum in strata]
    return stats.trim_mean(np.concatenate(repeated, axis=-1), 0.25, axis=-1)


def compute_profile(strata: Sequence[np.ndarray], thresholds: np.ndarray) -> np.ndarray:
    """Return the fraction of runs above each threshold, averaged over the strata. Thresholds are the first axis."""
    return np.mean([np.less.outer(thresholds, stratum).mean(-1) for stratum in strata], axis=0)


def bootstrap_strata(strata: list[np.ndarray], statistic: Callable[[Sequence[np.ndarray]], np.ndarray]) -> Estimate:
    """The percentile bootstrap of Agarwal et al. (2021), which resamples the seeds of each benchmark separately."""
    value = statistic(strata)
    if min(map(len, strata)) < 2:  # A stratum with one seed would contribute no variance.
        return Estimate(value, value * math.nan, value * math.nan)
    result = stats.bootstrap(
        strata,
        lambda *samples, axis: statistic(samples),
        n_resamples=RESAMPLE_COUNT,
        batch=500,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(value, *result.confidence_interval)


def aggregate_benchmarks(benchmarks: dict[str, Benchmark], metric: str) -> Aggregate | None:
    """Only benchmarks on which every run of every method has a score count, so that all methods are comparable."""
    methods = list_methods(benchmarks.values())
    names = [
        name
        for name, benchmark in benchmarks.items()
        if all(method in benchmark and np.isfinite(get_scores(benchmark[method], metric)).all() for method in methods)
    ]
    if not names:
        return None
    scores = {method: [get_scores(benchmarks[name][method], metric) for name in names] for method in methods}
    iqms = {method: bootstrap_strata(strata, compute_iqm) for method, strata in scores.items()}
    return Aggregate(metric, names, scores, iqms)
