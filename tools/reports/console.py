"""Console output and input checks of plot.py and overview.py."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from .runs import Run


def print_text(text: str, stream: TextIO) -> None:
    """Print text, replacing characters that the stream cannot encode. The reader may close the pipe, as head does."""
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes the stream again at exit.


def report_exclusions(exclusions: list[str]) -> None:
    for exclusion in exclusions:
        print_text(f"Left out {exclusion}", sys.stderr)


def check_column_count(column_count: int | None) -> None:
    if column_count is not None and column_count < 1:
        sys.exit(f"--columns must be at least 1, not {column_count}.")


def check_runs(runs: list[Run], roots: Sequence[Path]) -> None:
    if not runs:
        sys.exit(f"There is no finished imitation run under {', '.join(map(str, roots))}.")


def check_metric(runs: list[Run], metric: str) -> None:
    if all(math.isnan(run.get_score(metric)) for run in runs):
        key = "success_rate" if metric == "success" else "percent_of_expert"
        sys.exit(f"--metric {metric} needs {key}, which is null in every result.json. Use plot.py --metric return.")
