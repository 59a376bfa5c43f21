"""tools/tune.py, on gaifo.py and on a mock script that starts quickly."""

import json
import os
import shlex

import optuna
import pytest
import tune
from commands import SUBPROCESS_ENV, assert_rejected, call_main, to_argv
from synthetic_runs import write_run
from training_runs import get_tiny_flags

MOCK_SCRIPT = """
import argparse, json, pathlib
parser = argparse.ArgumentParser()
parser.add_argument("--run-dir", type=pathlib.Path)
run_dir = parser.parse_known_args()[0].run_dir
run_dir.mkdir(exist_ok=True)
(run_dir / "result.json").write_text(json.dumps({"return_mean": 1.5}))
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "POLL_INTERVAL", 0.02)
    monkeypatch.chdir(tmp_path)
    for name in ("experts/Arm-v0.pkl", "experts/Other-v0.pkl", "a.pkl", "b.pkl", "source/policy.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("first")
    (tmp_path / "learner.py").write_text(MOCK_SCRIPT)
    return tmp_path / "learner.py"


def run_search(script, trials, *fixed_args, search_range="lr=1e-5:1e-2:log"):
    output_dir = script.parent / "out"
    call_main(
        "tune",
        script,
        "--search",
        search_range,
        "--trials",
        trials,
        "--seeds",
        7,
        "--out",
        output_dir,
        "--",
        *fixed_args,
    )


def test_a_real_script_takes_a_searched_flag_whose_default_is_none(tmp_path, reach_demos, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", SUBPROCESS_ENV["PYTHONPATH"])
    fixed_args = to_argv(**get_tiny_flags("gaifo", reach_demos), cuda=False, threads=1, n_evals=1)
    search_args = ["--search", "penalty=0.5:0.6", "--trials", 1, "--seeds", 7, "--out", tmp_path]
    call_main("tune", "gaifo", *search_args, "--", *fixed_args)
    trial, confirmation = (
        json.loads((tmp_path / name / "result.json").read_text()) for name in ("trial-0", "best-0-s7")
    )
    assert 0.5 <= trial["args"]["penalty"] == confirmation["args"]["penalty"] <= 0.6
    assert (trial["seed"], confirmation["seed"]) == (10_000, 7)


def test_the_trial_with_the_highest_return_is_confirmed(script, capsys):
    script.write_text(MOCK_SCRIPT.replace("1.5", "float(parser.parse_known_args()[1][0].removeprefix('--lr='))"))
    run_search(script, 4)
    rates = [json.loads(path.read_text())["return_mean"] for path in script.parent.glob("out/trial-*/result.json")]
    (confirmation,) = script.parent.glob("out/best-*-s7/result.json")
    assert len(rates) == 4 and json.loads(confirmation.read_text())["return_mean"] == max(rates)
    assert f"--lr={max(rates)}" in shlex.split(capsys.readouterr().out.splitlines()[-1])


def test_a_search_resumes_until_the_script_is_edited(script, capsys):
    run_search(script, 1, "--env-id=Arm-v0")
    capsys.readouterr()
    script.write_text(f"{MOCK_SCRIPT}# Comments and another environment's file are ignored.\n")
    (script.parent / "experts/Other-v0.pkl").write_text("second")
    run_search(script, 2, "--env-id=Arm-v0")
    output = capsys.readouterr().out
    assert "Trial 1" in output and "Trial 0" not in output
    assert "another search" in assert_rejected(run_search, script, 3, "--env-id=Arm-v0", search_range="lr=0.1:0.2")
    script.write_text(MOCK_SCRIPT.replace("1.5", "2.5"))
    for trials in (2, 3):  # With no trial to add, the confirming runs would still mix.
        assert "learner.py changed" in assert_rejected(run_search, script, trials, "--env-id=Arm-v0")


@pytest.mark.parametrize(
    ("replaced", "fixed_args", "search_range"),
    [
        ("a.pkl", ["--demos", "a.pkl"], "lr=0:1"),
        ("b.pkl", [], "demos=a.pkl,b.pkl"),
        ("experts/Arm-v0.pkl", ["--env-id", "Arm-v0"], "lr=0:1"),
        ("experts/Arm-v0.pkl", [], "lr=0:1"),
        ("source/policy.pt", ["--init_policy=source"], "lr=0:1"),
    ],
)
def test_a_replaced_file_is_rejected_before_any_run(replaced, fixed_args, search_range, script):
    run_search(script, 1, *fixed_args, search_range=search_range)
    (script.parent / replaced).write_text("second")
    assert f"{replaced.removesuffix('/policy.pt')} changed" in assert_rejected(
        run_search, script, 2, *fixed_args, search_range=search_range
    )
    assert not list(script.parent.glob("out/trial-1*"))


def test_a_file_replaced_between_trials_stops_the_search(script):
    script.write_text(f"{MOCK_SCRIPT}pathlib.Path('a.pkl').write_text('second')")
    assert "a.pkl changed" in assert_rejected(run_search, script, 2, "--demos=a.pkl")


def test_a_study_that_records_no_digests_is_rejected(script):
    definition = {"script": script.name, "search": ["lr=0:1"], "flags": []}
    tune.open_study(script.parent / "out", definition).add_trial(optuna.trial.create_trial(value=1))
    assert "does not record" in assert_rejected(run_search, script, 2, search_range="lr=0:1")


def test_a_search_needs_no_symbolic_links(script, monkeypatch, capsys):
    def raise_privilege_error(*_):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr(os, "symlink", raise_privilege_error)
    run_search(script, 1)
    assert "mean 1.5" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (MOCK_SCRIPT.replace("1.5", "None"), "NaN or infinite reward"),
        ("raise SystemExit('No such environment.\\nTry another.')", "No such environment. Try another."),
        ("import tyro\ndef main(seed: int = 1): ...\ntyro.cli(main)", "--lr="),
        ("def (", "not valid Python"),
    ],
    ids=["no return", "rejected input", "unknown flag", "syntax"],
)
def test_a_failing_script_ends_the_search_with_its_reason(source, reason, script):
    script.write_text(source)
    assert reason in assert_rejected(run_search, script, 5)


def test_invalid_settings_are_rejected_before_any_run(script):
    assert "LOW:HIGH" in assert_rejected(run_search, script, 1, search_range="lr=fast")
    assert "--run-dir" in assert_rejected(run_search, script, 1, "--run_dir", "mine")
    assert "--eval-episodes" in assert_rejected(run_search, script, 1, "--eval-episodes", "0")
    assert not (script.parent / "out").exists()


def test_a_pruned_trial_stops_its_run(tmp_path):
    trial = optuna.create_study(direction="maximize", pruner=optuna.pruners.ThresholdPruner(lower=501)).ask()
    write_run(tmp_path / "trial", curve={1: 500})
    (tmp_path / "slow.py").write_text("import pathlib, time\ntime.sleep(30)\npathlib.Path(__file__).unlink()")
    with pytest.raises(optuna.TrialPruned):
        tune.run_script([str(tmp_path / "slow.py")], 1, tmp_path / "trial", trial)
    assert (tmp_path / "slow.py").exists()
