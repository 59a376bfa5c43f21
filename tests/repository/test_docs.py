"""The docs' examples run, their links and anchors resolve, and the flags and functions that they name exist."""

import contextlib
import functools
import io
import json
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from commands import SUBPROCESS_ENV
from project_paths import ALGORITHMS, ROOT, SCRIPTS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = (ROOT / "docs" / "your-own-environment.md").read_text(encoding="utf-8")
TUTORIAL_FILES = dict(re.findall(r"^```python\n# (\w+\.py)\n(.*?)^```", TUTORIAL, re.M | re.S))
ENTRY_POINTS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["scripts"]
FLAG = r"(?<![\w-])--[a-z][\w-]*"

# In offline mode alone, wandb would still report errors and query a cloud machine's metadata.
WANDB_OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
WANDB_OFFLINE |= {f"WANDB_X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO", "VIEWER")}


def run_command(command):
    """Run `python PROGRAM ...` in this process, which has already imported PyTorch, and return its output."""
    _, program, *flags = shlex.split(command)
    output = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with (
        mock.patch.multiple(sys, argv=[program, *flags], path=[*sys.path]),
        contextlib.redirect_stdout(output),
    ):
        try:
            runpy.run_path(program if program in TUTORIAL_FILES else str(ROOT / program), run_name="__main__")
        except SystemExit as error:
            assert not error.code, (command, error.code)
    output.seek(0)
    return output.read()


def test_tutorial_runs(tmp_path, monkeypatch):
    assert len(TUTORIAL_FILES) == TUTORIAL.count("```python")
    for name, source in TUTORIAL_FILES.items():
        (tmp_path / name).write_text(source, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    record_command, *commands = re.findall(r"^python .*", TUTORIAL, re.M)
    run_command(record_command)
    directories = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    env = SUBPROCESS_ENV | WANDB_OFFLINE | directories | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "track.py"], env=env) as tracker:  # wandb patches TensorBoard globally.
        outputs = {command: run_command(command) for command in commands}

    result = json.loads((tmp_path / "runs/dock/result.json").read_text())
    assert result["percent_of_expert"] > 90
    assert result["success_rate"] == 1
    assert (tmp_path / "dock.gif").read_bytes().startswith(b"GIF")
    assert (tmp_path / "runs/single/result.json").exists()
    for command, output in outputs.items():
        assert "inspect_demos.py" not in command or "No faults found" in output, command
        assert "play.py" not in command or "Success 100%" in output, command
    torch_action, onnx_action = np.float64(re.findall(r"[^\[\]\s]+", outputs["python use.py"])).reshape(2, 2)
    np.testing.assert_allclose(onnx_action, torch_action, atol=1e-5)
    obs, _ = gym.make("my_env:Dock-v0").reset(seed=0)
    scaled_obs, _ = gym.make("scaled_env:ScaledDock-v0").reset(seed=0)
    np.testing.assert_allclose(scaled_obs, 100 * obs)

    assert tracker.returncode == 0
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    for name in (b"losses/cloning_loss", b"percent_of_expert", b"weight_decay"):
        assert name in log.read_bytes()


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def list_anchors(page):
    """The anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert not broken_links


@functools.cache
def get_flags(program):
    """The flags of the program's parser: the first column of its --help, without those that descriptions mention."""
    if program == "tools/grid.py":  # It passes its arguments to the scripts.
        return set().union(*(get_flags(f"{script}.py") for script in ALGORITHMS))
    columns = re.findall(r"^[│|] (-[\w-]+(?:, --[\w-]+)*)", run_command(f"python {program} --help"), re.M)
    flags = set(re.findall(FLAG, " ".join(columns)))
    assert "--help" in flags, program
    return flags


def get_program(command_name):
    """The file behind an installed command."""
    return ENTRY_POINTS[command_name].removeprefix("leanil.").removesuffix(":main").replace(".", "/") + ".py"


def find_unknown_flags(text):
    """(program, flag) for each flag that a command in `text` passes to a program that lacks it."""
    text = re.sub(r"\\\n", " ", text).replace("./run_grid.sh", "leanil-grid")
    text = re.sub(r"\bleanil-[a-z-]+", lambda match: f"python {get_program(match[0])}", text)
    unknown_flags = []
    for program, arguments in re.findall(r"python ([\w/]+\.py)([^\n`&|#]*)", text):
        if program in TUTORIAL_FILES:
            continue
        own_arguments, _, script_arguments = arguments.partition(" -- ")  # tune.py passes the rest to a script.
        for flags, known_flags in (own_arguments, get_flags(program)), (script_arguments, get_flags("tools/grid.py")):
            unknown_flags += [(program, flag) for flag in re.findall(FLAG, flags) if flag not in known_flags]
    return unknown_flags


def test_flag_check_rejects_prefixes_suffixes_and_other_programs_flags():
    text = "`python bc.py --steps 1 --total 2 --no-seed --gamma=0.9 --no-cuda --seed=1`, and `leanil-play --n-traj 2`"
    expected = [("bc.py", flag) for flag in ("--steps", "--total", "--no-seed", "--gamma")]
    assert find_unknown_flags(text) == [*expected, ("tools/play.py", "--n-traj")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_use_existing_flags(page):
    assert not find_unknown_flags(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", ["algorithms", "running", "your-own-environment", "experts"])
def test_prose_names_existing_script_flags(name):
    known_flags = set().union(*(get_flags(f"{script}.py") for script in SCRIPTS))
    unknown_flags = set(re.findall(FLAG, read_prose(ROOT / "docs" / f"{name}.md"))) - known_flags
    assert not unknown_flags


@pytest.mark.parametrize("name", ["algorithms", "running"])
def test_prose_names_existing_identifiers_and_tags(name):
    source = "".join((ROOT / f"{script}.py").read_text(encoding="utf-8") for script in SCRIPTS)
    identifiers = set(re.findall(r"`([A-Za-z][\w/]{3,})`", read_prose(ROOT / "docs" / f"{name}.md"), re.ASCII))
    identifiers -= {"null", "OMP_NUM_THREADS", *(command.removeprefix("leanil-") for command in ENTRY_POINTS)}
    assert identifiers
    missing_identifiers = identifiers - set(re.findall(r"\w+(?:/\w+)?", source))
    assert not missing_identifiers
