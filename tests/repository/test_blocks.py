"""Each script is self-contained, and all copies of a shared block are identical."""

import ast
import re
import sys
import tomllib

import pytest
from commands import assert_rejected
from project_paths import ROOT, SCRIPTS
from sync_blocks import list_python_files, read_blocks, sync_blocks


def format_block(name, body):
    return f"# --- shared: {name} ---\n{body}\n\n\n"


def test_copies_are_identical():
    first_copies = {}
    for path in list_python_files(ROOT):
        for name, text in read_blocks(path).items():
            source, expected = first_copies.setdefault(name, (path, text))
            assert text == expected, f"{name} differs in {source.name} and {path.name}: run tools/sync_blocks.py"
            assert name == "main" or not re.search(r"\bArgs\b", text), f"{name} depends on Args"
    assert "trpo" in first_copies


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_only_the_declared_packages(script):
    text = (ROOT / f"{script}.py").read_text(encoding="utf-8")
    nodes = list(ast.walk(ast.parse(text)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    assert packages <= {"torch", "gymnasium", "mujoco", "numpy", "tyro", "tqdm", "filelock"}
    metadata = re.search(r"^# /// script\n(.*?)^# ///$", text, re.M | re.S)[1]
    declared = tomllib.loads(re.sub(r"^# ?", "", metadata, flags=re.M))["dependencies"]
    assert set(declared) <= set((ROOT / "requirements.txt").read_text().splitlines())


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_has_no_unused_block(script):
    text = (ROOT / f"{script}.py").read_text(encoding="utf-8")
    for name, body in read_blocks(ROOT / f"{script}.py").items():
        defined = re.findall(r"^(?:def|class) (\w+)", body, re.M)
        assert name == "main" or any(
            re.search(rf"\b{identifier}[(,]", text.replace(body, "")) for identifier in defined
        ), name


def test_sync_copies_only_the_blocks_a_file_has(tmp_path):
    (tmp_path / "a.py").write_text(format_block("y", "y = 1") + format_block("x", r"new = '\1'"))
    (tmp_path / "b.py").write_text("own = 1\n" + format_block("x", "old = 1\n\n\nolder = 2") + "# --- Own ---\nz = 1\n")
    sync_blocks(tmp_path / "a.py", tmp_path)
    assert (tmp_path / "b.py").read_text() == "own = 1\n" + format_block("x", r"new = '\1'") + "# --- Own ---\nz = 1\n"


def test_sync_changes_nothing_if_a_marker_is_invalid(tmp_path):
    (tmp_path / "a.py").write_text(format_block("x", "new = 1"))
    (tmp_path / "b.py").write_text(format_block("x", "old = 1"))
    (tmp_path / "c.py").write_text(format_block("x", "old = 1") * 2)
    assert "c.py" in assert_rejected(sync_blocks, tmp_path / "a.py", tmp_path)
    assert "old" in (tmp_path / "b.py").read_text()
