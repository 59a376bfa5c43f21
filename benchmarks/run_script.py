"""One timed run of a script's own command. time_scripts.py starts it with a directory that holds config.json."""

import contextlib
import importlib
import json
import multiprocessing
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from benchmarks.stopwatch import Stopwatch


class GoalReached(BaseException):
    """Stops training. It is not an Exception, so that the script does not report it as an error."""


def run_script(script: str, flags: list[str], goal: float | None, cpu_time: bool) -> Stopwatch:
    """Train until an evaluation reaches `goal`, or to the end. Replaces two names in the script's module."""
    stopwatch = Stopwatch(cpu_time)
    module: Any = importlib.import_module(script)

    class TimedRun(module.Run):
        def iterate(self, *args: Any, **kwargs: Any) -> Iterator[float]:
            for progress in super().iterate(*args, **kwargs):
                if stopwatch.iteration_count == 0:
                    stopwatch.start_training()
                stopwatch.iteration_count += 1
                yield progress

        def log_evaluation(self) -> float:
            episodic_return = super().log_evaluation()
            stopwatch.add_evaluation(self.step, episodic_return)
            if goal is not None and episodic_return >= goal:
                raise GoalReached
            return episodic_return

    module.Run = TimedRun
    module.evaluate_policy = stopwatch.pause()(module.evaluate_policy)
    sys.argv = [script, *flags]
    with contextlib.suppress(GoalReached), contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError):  # It is new in MuJoCo 4.2.
            from mujoco.batch import Batch

            stack.enter_context(mock.patch.object(Batch, "step", stopwatch.time_physics()(Batch.step)))
        module.main()
    return stopwatch


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    config = json.loads((directory / "config.json").read_bytes())
    multiprocessing.set_start_method(config.pop("start_method"))
    run_script(**config).save(directory / "timing.json")
