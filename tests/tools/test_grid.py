"""run_grid.sh, with mock commands in place of Python, nvidia-smi and sbatch."""

import csv
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from commands import SUBPROCESS_ENV, assert_rejected, call_main
from demonstrations import record_demo_file
from edited_scripts import write_edited_script
from project_paths import ROOT

TIMEOUT = 60  # seconds
PRINT_ARGUMENTS = r'printf "%s\n" "$@"'
# Like Slurm, it rejects an index above its limit and runs a copy of the script. It runs the first and last index.
SBATCH = """
while [[ $1 = --* ]]; do
  echo "$1" >>sbatch-options
  [[ $1 != --array=* ]] || IFS=- read -r first last <<<"${1#*=}"
  shift
done
((last <= ${MAX_INDEX:-1000})) || { echo "Invalid job array specification" >&2; exit 1; }
echo "Submitted $((last - first + 1))"
cp "$1" "$0.spool"
for index in "$first" "$last"; do SLURM_ARRAY_TASK_ID=$index bash "$0.spool" "${@:2}"; done
"""
# Succeeds only if JOB_COUNT jobs run at the same time.
WAIT_FOR_OTHER_JOBS = """
touch "started.$$"
for _ in {1..600}; do set -- started.*; (($# < JOB_COUNT)) || exit 0; sleep 0.05; done
exit 1
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_command("python", PRINT_ARGUMENTS)
    write_command("sbatch", SBATCH)
    write_command("nvidia-smi", r"printf '0\n1\n'")


def write_command(name, body):
    path = Path("bin", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


def start_grid(*flags, **variables):
    env = {name: value for name, value in SUBPROCESS_ENV.items() if name != "CUDA_VISIBLE_DEVICES"}
    env |= {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}", "PYTHON": "python", "JOBS": "2", "OUT": "out"}
    env |= {"ALGOS": "bc", "N_TRAJ": "1", "SEEDS": "1", "ENV_ID": "CartPole-v1"} | variables
    return subprocess.Popen(
        ["bash", ROOT / "run_grid.sh", *flags],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background pytest ignores SIGINT.
    )


def run_grid(*flags, expected_status=0, **variables):
    process = start_grid(*flags, **variables)
    output, _ = process.communicate(timeout=TIMEOUT)
    assert process.returncode == expected_status, output
    return output


def read_logs(output_dir="out"):
    """Return each run's log lines, which are by default the arguments that Python received."""
    return {path.stem: path.read_text().splitlines() for path in Path(output_dir).glob("logs/*.log")}


def get_flag(command, flag):
    return command[command.index(flag) + 1] if flag in command else None


def run_in_process(command):
    """Run a logged command without the cost of importing PyTorch again."""
    with mock.patch.object(sys, "argv", command), mock.patch.object(sys, "path", [*sys.path]):
        runpy.run_path(command[0], run_name="__main__")


def join_range(count):
    return " ".join(str(index + 1) for index in range(count))


def test_documented_commands_take_an_edited_script_to_a_pdf_figure_and_a_latex_table():
    page = (ROOT / "docs/study.md").read_text(encoding="utf-8")
    assignments, plot_flags = re.search(r"^(ALGOS=\"amp .*) \./run_grid.sh\npython plot.py (.*)", page, re.M).groups()
    variables = dict(assignment.split("=", 1) for assignment in shlex.split(assignments))
    write_edited_script("gaifo", Path("amp.py"), ("nn.ReLU", "nn.ELU"))
    run_grid("--total-steps=2048", "--eval-episodes=5", "--n-evals=1", **variables)
    for command in read_logs(variables["OUT"]).values():
        run_in_process(command)
    call_main("plot", *shlex.split(plot_flags))

    assert Path("figures/learning-curves.pdf").read_bytes().startswith(b"%PDF")
    header, *rows = (line.split(" & ") for line in Path("figures/results.tex").read_text().splitlines() if "&" in line)
    assert header[1:3] == ["Acrobot-v1", "CartPole-v1"]
    assert [row[0] for row in rows] == ["BC", "GAIL", "GAIfO", "amp"]
    (result_path,) = Path(variables["OUT"]).glob("CartPole-v1__amp__*/result.json")
    result = json.loads(result_path.read_text())
    assert float(rows[3][2].strip("$")) == pytest.approx(result["return_mean"], abs=0.05)
    with Path("figures/results.csv").open() as file:
        amp_row = list(csv.DictReader(file))[-1]
    assert float(amp_row["percent_of_expert"]) == pytest.approx(result["percent_of_expert"])


def test_the_script_decides_whether_a_run_is_finished():
    demos = record_demo_file(Path("demos.pkl"), "CartPole-v1", 1, lambda obs: 0)
    flags = "--total-steps=256", "--eval-episodes=1"
    run_grid(*flags, ENV_ID="CartPole-v1=demos.pkl")
    (command,) = read_logs().values()
    run_in_process(command)
    (result_path,) = Path("out").glob("*/result.json")
    result = result_path.read_bytes()
    run_in_process(command)

    record_demo_file(demos, "CartPole-v1", 1, lambda obs: 1)
    os.utime(demos, (0, 0))
    run_grid(*flags, ENV_ID="CartPole-v1=demos.pkl")
    assert list(read_logs().values()) == [command * 2]
    assert "demos_digest" in assert_rejected(run_in_process, command)
    assert result_path.read_bytes() == result


def test_each_environment_gets_its_own_demonstrations():
    Path("my demos.pkl").touch()
    Path("other.pkl").touch()
    environments = r"CartPole-v1 sim:Arm-v0=my\ demos.pkl sim:Arm-v0=other.pkl"
    assert "[6/6]" in run_grid(ENV_ID=environments, N_TRAJ="5 all", SEEDS="7\n7")
    logs = read_logs()
    actual = {tuple(get_flag(log, flag) for flag in ("--env-id", "--demos", "--n-traj")) for log in logs.values()}
    sources = ("CartPole-v1", None), ("sim:Arm-v0", "my demos.pkl"), ("sim:Arm-v0", "other.pkl")
    assert actual == {(*source, count) for source in sources for count in ("5", None)}
    assert "--run-dir=out/CartPole-v1__bc__n5__s7" in logs["CartPole-v1__bc__n5__s7"]


def test_own_scripts_are_found_and_get_the_bundled_demonstrations():
    Path("variants").mkdir()
    for name in ("amp.py", "gail.py", "variants/wail.py"):
        Path(name).touch()
    run_grid(ALGOS="bc gail amp variants/wail.py")
    bundled_demos = str(ROOT / "experts/CartPole-v1.pkl")
    assert {name.split("__")[1]: (Path(log[0]), get_flag(log, "--demos")) for name, log in read_logs().items()} == {
        "bc": (ROOT / "bc.py", None),
        "gail": (Path.cwd() / "gail.py", bundled_demos),
        "amp": (Path.cwd() / "amp.py", bundled_demos),
        "wail": (Path.cwd() / "variants/wail.py", bundled_demos),
    }


@pytest.mark.parametrize("slurm", ["0", "1"])
@pytest.mark.parametrize("output_dir", ["-x", "mis ejecución"])
def test_arguments_and_paths_are_passed_verbatim(output_dir, slurm):
    flags = ["--env-kwargs", "note=a, $(b) * 'c' {} \\", ""]
    run_grid(*flags, OUT=output_dir, SLURM=slurm)
    ((name, command),) = read_logs(output_dir).items()
    assert command[-3:] == flags
    assert Path(command[-4].removeprefix("--run-dir=")) == Path(output_dir, name)


@pytest.mark.parametrize("failure", ["exit 1", "exit 255", "kill -KILL $$"])
def test_a_failed_run_is_listed_and_does_not_stop_the_others(failure):
    write_command("python", f'[[ "$*" != *"--seed 1 "* ]] || {failure}')
    output = run_grid(SEEDS="1 2 3", JOBS="1", expected_status=1)
    assert output.count(" finished\n") == 2
    assert output.splitlines()[-1] == "Failed: out/logs/CartPole-v1__bc__n1__s1.log"


@pytest.mark.parametrize(("signal_number", "expected_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_stops_every_job(signal_number, expected_status):
    os.mkfifo("jobs")
    write_command("python", f"exec 3>jobs; echo started >&3; exec sleep {TIMEOUT}")
    process = start_grid(SEEDS="1 2 3")
    with open("jobs") as jobs:
        assert [jobs.readline(), jobs.readline()] == ["started\n"] * 2
        signal_time = time.monotonic()
        process.send_signal(signal_number)
        assert jobs.read() == ""  # End of file means that both jobs have exited.
    assert time.monotonic() - signal_time < TIMEOUT / 2
    process.communicate(timeout=TIMEOUT)
    assert process.returncode == expected_status
    assert len(read_logs()) == 2


def test_default_job_count_is_the_core_count_despite_openmp_limits():
    write_command("nproc", 'echo "${OMP_NUM_THREADS:-${OMP_THREAD_LIMIT:-3}}"')  # GNU nproc on three cores
    write_command("python", WAIT_FOR_OTHER_JOBS)
    run_grid(SEEDS="1 2 3", JOBS="", OMP_THREAD_LIMIT="1", JOB_COUNT="3")


@pytest.mark.parametrize(("variables", "gpus"), [({}, {"0", "1"}), ({"CUDA_VISIBLE_DEVICES": "3,5,6"}, set("356"))])
def test_concurrent_jobs_never_share_a_gpu(variables, gpus):
    lock_gpu = """echo "$CUDA_VISIBLE_DEVICES"; mkdir "gpu$CUDA_VISIBLE_DEVICES" || exit 1"""
    write_command("python", f"{lock_gpu}\ntrap 'rmdir gpu$CUDA_VISIBLE_DEVICES' EXIT\n{WAIT_FOR_OTHER_JOBS}")
    run_grid("--cuda", SEEDS=join_range(7), JOBS="", JOB_COUNT=str(len(gpus)), **variables)
    assert {log[0] for log in read_logs().values()} == gpus


def test_cuda_without_a_gpu_warns():
    write_command("nvidia-smi", "echo 'No devices were found'; exit 6")
    assert "no GPU" in run_grid("--cuda")


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [([], {}, []), (["--cuda"], {}, ["gpu:1"]), (["--cuda"], {"SBATCH_GRES": "gpu:a100:1"}, ["gpu:a100:1"])],
)
def test_slurm_jobs_request_a_gpu_only_with_cuda(flags, variables, expected):
    run_grid(*flags, SLURM="1", **variables)
    assert re.findall("--gres=(.*)", Path("sbatch-options").read_text()) == expected
    (command,) = read_logs().values()
    assert [flag for flag in command if flag.endswith("-cuda")][-1] == ("--cuda" if flags else "--no-cuda")


def test_slurm_arrays_stay_under_the_index_limit():
    output = run_grid(ALGOS="bc gail", N_TRAJ=join_range(5), SEEDS=join_range(250), SLURM="1")
    assert output.splitlines()[1:] == ["Submitted 1000", "Submitted 1000", "Submitted 500"]
    names = ["bc__n1__s1", "gail__n5__s100", "bc__n1__s101", "gail__n5__s200", "bc__n1__s201", "gail__n5__s250"]
    assert set(read_logs()) == {f"CartPole-v1__{name}" for name in names}
    command = read_logs()["CartPole-v1__gail__n5__s200"]
    assert command[:7] == [str(ROOT / "gail.py"), "--env-id", "CartPole-v1", "--n-traj", "5", "--seed", "200"]


def test_array_size_fits_a_cluster_with_a_lower_limit():
    variables = {"SLURM": "1", "SEEDS": join_range(10), "MAX_INDEX": "3"}
    assert "ARRAY_SIZE" in run_grid(expected_status=2, **variables).splitlines()[-1]
    assert run_grid(ARRAY_SIZE="4", **variables).splitlines()[1:] == ["Submitted 4", "Submitted 4", "Submitted 2"]


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--seed=4"], {}, "--seed=4"),
        (["--demos=a.pkl"], {"ENV_ID": "CartPole-v1=bin"}, "--demos"),
        ([], {"ENV_ID": "CartPole-v1=missing.pkl"}, "missing.pkl"),
        ([], {"ALGOS": "dagger"}, "dagger.py"),
        ([], {"ALGOS": "bc bc.py"}, "two scripts"),
        ([], {"N_TRAJ": "5,10"}, "5,10"),
        ([], {"SEEDS": "all"}, "SEEDS"),
        ([], {"SEEDS": " "}, "at least one"),
        ([], {"JOBS": "0"}, "JOBS"),
        ([], {"ARRAY_SIZE": "0"}, "ARRAY_SIZE"),
    ],
)
def test_invalid_settings_are_rejected(flags, variables, cause):
    (message,) = run_grid(*flags, expected_status=2, **variables).splitlines()
    assert cause in message
    assert not Path("out").exists()
