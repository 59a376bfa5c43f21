"""The built package: one top-level name, a working command for each program, and the bundled demonstrations."""

import csv
import importlib.metadata
import subprocess
import sys

from commands import SUBPROCESS_ENV
from project_paths import ROOT, SCRIPTS

# One process for all commands, because each would spend seconds importing PyTorch.
PRINT_HELP = """
import importlib.metadata, sys
(distribution,) = importlib.metadata.distributions(path=[sys.argv[1]])
for entry_point in distribution.entry_points:
    if entry_point.name != "leanil-grid":  # It replaces the process.
        sys.argv = [entry_point.name, "--help"]
        try:
            entry_point.load()()
        except SystemExit as error:
            assert not error.code, (entry_point.name, error.code)
"""


def list_modules(root):
    return {path.relative_to(root).as_posix() for path in root.glob("tools/**/*.py")}


def test_installed_commands_run_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    pip_flags = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *pip_flags, ROOT], check=True)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "leanil"}
    assert list_modules(ROOT) - list_modules(site / "leanil") == {"tools/sync_blocks.py", "tools/bench_tools.py"}
    for runner in ("run_script.py", "run_peer.py"):  # leanil-bench starts these by path.
        assert (site / "leanil" / "benchmarks" / runner).exists()
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    assert {f"leanil-{script.replace('_', '-')}" for script in SCRIPTS} < distribution.entry_points.names

    def run_command(*argv):
        env = SUBPROCESS_ENV | {"PYTHONPATH": str(site), "ALGOS": "bc", "N_TRAJ": "1", "SEEDS": "1"}
        return subprocess.check_output(argv, cwd=tmp_path, env=env, encoding="utf-8")

    assert run_command(sys.executable, "-c", PRINT_HELP, site).count("usage:") == len(distribution.entry_points) - 1
    run_command(site / "bin" / "leanil-grid", "--total-steps=256", "--eval-episodes=1")
    run_command(site / "bin" / "leanil-plot")
    _, row = csv.reader((tmp_path / "figures" / "results.csv").read_text(encoding="utf-8").splitlines())
    assert row[:4] == ["HalfCheetah-v4", "BC", "1", "1"]
