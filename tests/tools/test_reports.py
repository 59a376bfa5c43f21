"""tools/reports: reading runs, labeling them and their statistics, against hand-computed values."""

import functools
import math
import os
import shutil

import numpy as np
import pytest
from project_paths import ROOT
from reports import estimates, event_logs
from reports.labels import group_into_benchmarks, group_into_studies
from reports.runs import read_runs
from scipy import stats
from synthetic_runs import write_run, write_runs
from torch.utils.tensorboard import SummaryWriter


def count_runs_by_label(directory):
    (study,) = group_into_studies(read_runs([directory])[0]).values()
    return {label: sum(map(len, series.runs_by_count.values())) for label, series in study.items()}


def read_benchmarks(directory):
    return group_into_benchmarks(read_runs([directory])[0])


def test_resumed_log_purges_repeated_steps_and_keeps_the_last_value(tmp_path):
    with SummaryWriter(tmp_path, filename_suffix=".a") as writer:
        for step in (1, 2, 3):
            writer.add_scalar("eval/episodic_return", 10 * step, step)
    with SummaryWriter(tmp_path, purge_step=2) as writer:
        writer.add_scalar("eval/episodic_return", 500, 4)
        writer.add_scalar("eval/episodic_return", 480, 4)
    # File names end in a counter, which does not sort numerically within one second.
    next(tmp_path.glob("*.a")).rename(tmp_path / "events.out.tfevents.0")
    assert event_logs.read_curve(tmp_path) == {1: 10, 4: 480}


def test_cache_is_used_until_the_log_changes(tmp_path, monkeypatch):
    run_dir, cache_path = tmp_path / "run", tmp_path / "cache.json"
    write_run(run_dir, curve={1000: 7})
    cache_path.write_text('{"truncated')
    read_runs([run_dir], cache_path=cache_path)
    with monkeypatch.context() as patch:
        patch.delattr(event_logs, "RawEventFileLoader")
        assert read_runs([run_dir], cache_path=cache_path)[0][0].get_curve("return") == {1000: 7}
    shutil.rmtree(run_dir)
    write_run(run_dir, curve={1000: 8})
    assert read_runs([run_dir], cache_path=cache_path)[0][0].get_curve("return") == {1000: 8}


def test_worker_processes_keep_each_log_with_its_run(tmp_path, monkeypatch):
    monkeypatch.setattr(event_logs, "MIN_RUNS_PER_PROCESS", 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    write_runs(tmp_path, *({"curve": {1000: seed}} for seed in range(3)))
    assert {run.result["seed"]: run.get_curve("return")[1000] for run in read_runs([tmp_path])[0]} == {0: 0, 1: 1, 2: 2}


def test_every_excluded_run_has_a_reason(tmp_path):
    for name in ("valid", "unfinished", "bad-json", "truncated-log"):
        write_run(tmp_path / name)
    (tmp_path / "unfinished/result.json").unlink()
    (tmp_path / "bad-json/result.json").write_text('{"algo": "bc"')
    os.truncate(next(tmp_path.glob("truncated-log/events*")), 100)
    write_run(tmp_path / "bad-value", seconds="many")
    write_run(tmp_path / "expert", algo="sac_expert")
    write_run(tmp_path / "frozen", {"frozen_reward": "runs/airl"})
    write_run(tmp_path / "nan", return_mean=math.nan)
    write_run(tmp_path / "unevaluated", return_mean=None, eval_episodes=0)
    runs, exclusions = read_runs([tmp_path])
    assert [run.directory.name for run in runs] == ["valid"]
    assert [line.split(" (")[0] for line in exclusions] == [
        "bad-json: damaged",
        "bad-value: damaged",
        "expert: an expert's run",
        "frozen: trained on a frozen reward",
        "nan: no return: a reward was NaN or infinite",
        "truncated-log: damaged",
        "unevaluated: no return: it was not evaluated",
        "unfinished: unfinished",
    ]


@pytest.mark.parametrize("needs_curves", [True, False])
@pytest.mark.parametrize(("newer", "older"), ["ab", "ba"])
def test_newer_run_of_a_seed_is_kept(newer, older, needs_curves, tmp_path):
    write_run(tmp_path / newer, wall_time=2e9)
    write_run(tmp_path / older, wall_time=1e9)  # Its files are modified later, as after a copy.
    runs, exclusions = read_runs([tmp_path], needs_curves)
    assert [run.directory.name for run in runs] == [newer]
    assert exclusions == [f"{older}: replaced by {newer}, a newer run of the same seed"]


def test_stored_runs_of_the_first_release_are_read():
    counts = count_runs_by_label(ROOT / "tests/data/release-1/finished")
    assert counts == {"BC": 1, "AIRL (state_only=False)": 1, "AIRL (state_only=True)": 1}


GAIL = {"algo": "gail"}
LABEL_CASES = {
    "hardware and paths": ([{}, {"args": {"threads": 2, "cuda": True, "demos": "copy.pkl"}}], {"BC": 2}),
    "flag": ([{}, {"args": {"lr": 1}}, GAIL], {"BC (lr=0.01)": 1, "BC (lr=1)": 1, "GAIL": 1}),
    "edit in place": ([{}, {"code": "abcdef12"}], {"BC (code c0de00)": 1, "BC (code abcdef)": 1}),
    "renamed copies": (
        [GAIL, GAIL | {"exp_name": "amp", "code": "1"}, GAIL | {"exp_name": "wail", "code": "2"}],
        {"GAIL": 1, "amp": 1, "wail": 1},
    ),
    "shared exp_name": ([{"exp_name": "tuned"}, GAIL | {"exp_name": "tuned"}], {"BC: tuned": 1, "GAIL: tuned": 1}),
    "exp_name of another algorithm": ([{"exp_name": "GAIL"}, GAIL], {"BC: GAIL": 1, "GAIL": 1}),
    "exp_name equal to a label": (
        [GAIL | {"exp_name": "GAIL + BC"}, GAIL | {"args": {"bc_steps": 8}}],
        {"GAIL + BC": 1, "GAIL + BC (series 2)": 1},
    ),
    "expert resets": (
        [GAIL | {"args": {"expert_reset_fraction": fraction}} for fraction in (0.0, 0.7, 0.7)],
        {"GAIL": 1, "GAIL + expert resets": 2},
    ),
    "warm starts": (
        [GAIL | {"started_from": "bco", "args": {"init_policy": path, "expert_reset_fraction": 1}} for path in "ab"],
        {"GAIL after BCO + expert resets": 2},
    ),
    "evaluation episodes": ([{}, {}, GAIL | {"eval_episodes": 100}], {"BC": 2, "GAIL (eval_episodes=100)": 1}),
    "old protocol": ([{"is_old": True}, {"is_old": True}, GAIL], {"BC (old evaluation protocol)": 2, "GAIL": 1}),
    "less data": ([{}, GAIL | {"args": {"subsample": 20}}], {"BC": 1, "GAIL (subsample=20)": 1}),
    "env_kwargs in any order": (
        [{"args": {"env_kwargs": pairs}} for pairs in ([], ["a=2", "b=1"], ["b=1", "a=2"])],
        {"BC": 1, "BC (environment a=2 b=1)": 2},
    ),
    "demonstrations": (
        [{}, GAIL | {"demos_digest": "7ee75f00", "args": {"demos": "data/mine.pkl"}}],
        {"BC (bundled b8e916)": 1, "GAIL (mine.pkl 7ee75f)": 1},
    ),
}


@pytest.mark.parametrize(("overrides", "expected"), LABEL_CASES.values(), ids=LABEL_CASES)
def test_series_labels(overrides, expected, tmp_path):
    write_runs(tmp_path, *overrides)
    assert count_runs_by_label(tmp_path) == expected


def test_a_method_has_one_label_across_environments(tmp_path):
    hopper = {"env_id": "Hopper-v4", "eval_episodes": 100}
    cartpole_runs = {"args": {"entropy": 0.2}}, {"args": {"entropy": 0.2, "lr": 1}}
    write_runs(tmp_path, *cartpole_runs, hopper | {"args": {"entropy": 0}})
    labels = {name: [method.label for method in methods] for name, methods in read_benchmarks(tmp_path).items()}
    assert labels == {"CartPole-v1": ["BC (lr=0.01)", "BC (lr=1)"], "Hopper-v4": ["BC (lr=0.01)"]}


@pytest.mark.parametrize(
    "overrides",
    [
        {"percent_of_expert": None},
        {"percent_of_expert": None, "random_return": None},
        {"percent_of_expert": -269.0, "expert_return": 20.0},
    ],
)
def test_one_missing_percentage_removes_the_mean_percentage(overrides, tmp_path):
    write_runs(tmp_path, {}, overrides)
    row = estimates.summarize_runs(read_runs([tmp_path])[0])
    assert row["return_mean"] == 420
    assert np.isnan([row["percent_of_expert"], row["steps_to_expert"], row["seeds_at_expert"]]).all()


def test_each_percentage_uses_its_own_random_return(tmp_path):
    write_runs(tmp_path, {}, {"random_return": 340.0})
    assert estimates.summarize_runs(read_runs([tmp_path])[0])["percent_of_expert"] == pytest.approx((80 + 50) / 2)


def test_steps_to_expert_counts_from_the_last_dip():
    assert estimates.compute_steps_to_expert({1: 100, 2: 90, 3: 95, 4: 101}) == 3
    assert math.isnan(estimates.compute_steps_to_expert({1: 100, 2: 90}))


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([[99, 100, 101], [49, 50, 51], [98, 100, 102]], "a dip at 1 "),
        ([[99, 100, 101], [20, 99, 101], [98, 100, 102]], "no dip"),
        ([[10, 11], [50, 51], [90, 91]], "no dip"),
        ([[500, 500], [500, 500], [500, 500]], "no dip"),
        ([[100], [10], [100]], "not tested"),
    ],
)
def test_critical_zone_must_exceed_seed_noise(returns, expected):
    assert estimates.describe_critical_zone(dict(enumerate(np.array(returns)))).startswith(expected)


def test_welch_p_value_matches_scipy():
    first, second = np.array([1.0, 2, 4]), np.array([3.0, 7, 8, 9])
    expected = stats.ttest_ind(first, second, equal_var=False, alternative="less").pvalue
    assert estimates.compute_welch_p_value(first, second) == pytest.approx(expected)


def test_iqm_is_the_mean_of_the_middle_half():
    strata = [np.array([1000, 10, 40, 20]), np.array([-500, 70, 30, 90])]
    assert estimates.compute_iqm(strata) == (20 + 30 + 40 + 70) / 4


def test_benchmarks_have_equal_weight_whatever_their_seed_count():
    strata = [np.zeros(2), np.full(6, 100.0)]
    assert estimates.compute_iqm(strata) == 50
    assert estimates.compute_profile(strata, np.array([-1, 0, 99, 100])).tolist() == [1, 0.5, 0.5, 0]


def test_bootstrap_resamples_within_each_benchmark():
    # Resampling the first benchmark gives (0, 0), (0, 40) or (40, 40), with probabilities 1/4, 1/2 and 1/4. The middle
    # half is its maximum and 100, so the IQM is 50 or 70. Resampling the pooled scores would reach 100.
    strata = [np.array([0.0, 40]), np.array([100.0, 100])]
    assert estimates.bootstrap_strata(strata, estimates.compute_iqm) == (70, 50, 70)
    compute_profile = functools.partial(estimates.compute_profile, thresholds=np.array([20, 50]))
    assert np.array(estimates.bootstrap_strata(strata, compute_profile)).T.tolist() == [[0.75, 0.5, 1], [0.5] * 3]


def test_bootstrap_interval_has_95_percent_coverage():
    # The resampled mean is X / 16 with X ~ Binomial(16, 1/2). P(X <= 3) is 0.011 and P(X <= 4) is 0.038.
    _, low, high = estimates.bootstrap_strata([np.arange(16) % 2], lambda strata: strata[0].mean(-1))
    assert (low, high) == pytest.approx((4 / 16, 12 / 16))


def test_one_seed_gives_no_bootstrap_interval():
    iqm = estimates.bootstrap_strata([np.array([10.0]), np.array([30.0, 50])], estimates.compute_iqm)
    assert iqm.value == 20 and np.isnan([iqm.low, iqm.high]).all()


def test_aggregate_uses_only_benchmarks_with_a_score_for_every_method(tmp_path):
    incomplete = {"env_id": "A-v0", "return_mean": 100.0}
    unscored = {"env_id": "B-v0", "percent_of_expert": None}
    write_runs(tmp_path, {}, GAIL | {"return_mean": 500.0}, incomplete, unscored, GAIL | {"env_id": "B-v0"})
    benchmarks = read_benchmarks(tmp_path)
    aggregate = estimates.aggregate_benchmarks(benchmarks, "normalized")
    assert aggregate.benchmark_names == ["CartPole-v1"]
    assert {method.label: iqm.value for method, iqm in aggregate.iqms.items()} == {"BC": 80, "GAIL": 100}
    del benchmarks["CartPole-v1"]
    assert estimates.aggregate_benchmarks(benchmarks, "normalized") is None
