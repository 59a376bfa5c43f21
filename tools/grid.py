"""The `leanil-grid` command: run_grid.sh, with the interpreter that LeanIL is installed in."""

import os
import sys
from pathlib import Path


def main() -> None:
    os.environ.setdefault("PYTHON", sys.executable)
    os.execvp("bash", ["bash", str(Path(__file__).resolve().parent.parent / "run_grid.sh"), *sys.argv[1:]])
