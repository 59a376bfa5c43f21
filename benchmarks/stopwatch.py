"""Clocks that the scripts and their peers share. The peers' interpreter imports this, so it needs no package."""

import contextlib
import json
import os
import resource
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Stopwatch:
    """Records an evaluation curve against a clock that stops during evaluation."""

    def __init__(self, cpu_time: bool) -> None:
        self.clock = time.process_time if cpu_time else time.time
        self.paused_seconds = 0.0
        self.physics_seconds = 0.0
        self.training_start = self.clock()
        self.iteration_count = 0
        self.curve: list[tuple[int, float, float]] = []  # (step, clock, return)

    def get_time(self) -> float:
        return self.clock() - self.paused_seconds

    def start_training(self) -> None:
        self.training_start = self.get_time()

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        start, physics_seconds = self.clock(), self.physics_seconds
        yield
        self.paused_seconds += self.clock() - start
        self.physics_seconds = physics_seconds

    @contextlib.contextmanager
    def time_physics(self) -> Iterator[None]:
        start = self.clock()
        yield
        self.physics_seconds += self.clock() - start

    def add_evaluation(self, step: int, episodic_return: float) -> None:
        self.curve.append((int(step), self.get_time(), float(episodic_return)))

    def save(self, path: Path) -> None:
        names = "training_start", "iteration_count", "curve", "paused_seconds", "physics_seconds"
        path.write_text(json.dumps({name: getattr(self, name) for name in names}))


class ProcessUsage(NamedTuple):
    launch_time: float  # Unix time
    seconds: float
    peak_megabytes: float


def measure_process(command: list[Any], threads: int) -> ProcessUsage:
    """Run `command`, or exit with the end of its output if it fails."""
    argv = [str(argument) for argument in command]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    # Linux counts a parent's memory in its child's peak, so the parent is this small module and not the caller.
    launcher = [sys.executable, __file__, *argv]
    process = subprocess.run(launcher, capture_output=True, text=True, errors="replace", env=environment)
    if process.returncode:
        sys.exit(f"{shlex.join(argv)} failed:\n{' '.join(process.stderr.splitlines()[-2:])}")
    return ProcessUsage(*map(float, process.stdout.split()))


if __name__ == "__main__":
    launch_time = time.time()
    status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(launch_time, time.time() - launch_time, peak / (1e6 if sys.platform == "darwin" else 1e3))
    sys.exit(status)
