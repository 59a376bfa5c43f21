"""Run directories with chosen results, for the tests of tables and figures."""

import json

from torch.utils.tensorboard import SummaryWriter

# With these baselines, a return of R is (R - 100) / 4 percent of expert.
VERSION_0_1_RESULT = {
    "format_version": 1,
    "algo": "bc",
    "env_id": "CartPole-v1",
    "seed": 1,
    "n_traj": 2,
    "demos_digest": "b8e916e8cf8fc195",
    "expert_return": 500.0,
    "steps": 1000,
    "return_mean": 420.0,
    "return_std": 30.0,
    "random_return": 100.0,
    "percent_of_expert": 80.0,
    "seconds": 0.3,
    "args": {"demos": None, "eval_episodes": 20, "n_evals": 2, "lr": 0.01, "subsample": 1},
}


def write_run(run_dir, args=None, curve=None, success_curve=None, wall_time=1e9, is_old=False, **overrides):
    """Write a finished run of the current version, or of version 0.1.0. `curve` maps steps to returns."""
    result = VERSION_0_1_RESULT | overrides | {"args": VERSION_0_1_RESULT["args"] | (args or {})}
    if not is_old:
        result = {"exp_name": result["algo"], "code": "c0de00", "eval_episodes": 20, "success_rate": None} | result
    curves = {"eval/episodic_return": curve or {result["steps"]: 490}, "eval/success_rate": success_curve or {}}
    with SummaryWriter(run_dir) as writer:
        for tag, points in curves.items():
            for step, value in points.items():
                writer.add_scalar(tag, value, step, walltime=wall_time)
    (run_dir / "result.json").write_text(json.dumps(result))


def write_runs(directory, *overrides):
    """Write one run per dictionary of `write_run` arguments, each with its own seed."""
    for seed, run_overrides in enumerate(overrides):
        write_run(directory / str(seed), **{"seed": seed} | run_overrides)
