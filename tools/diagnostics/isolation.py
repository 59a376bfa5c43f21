"""Checks that an environment's instances are independent, as the scripts' vector environments assume."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from shared_blocks import FlatEnv, Task

FIRST_SEED = 2**32  # Disjoint from the evaluation seeds.
REPEAT_COUNT = 4


def get_global_rng_states() -> dict[str, bytes]:
    return {"Python's": pickle.dumps(random.getstate()), "NumPy's": pickle.dumps(np.random.get_state())}


def find_used_rngs(function: Any) -> str:
    before = get_global_rng_states()
    function()
    return " and ".join(name for name, state in get_global_rng_states().items() if state != before[name])


def check_global_rngs(task: Task, action: Any) -> Iterator[str]:
    def run_steps() -> None:
        for _ in range(min(task.horizon, 100)):
            if any(env.step(action)[2:4]):
                break

    with FlatEnv(task).env as env:  # The wrapper itself seeds the global generators.
        reset_rngs = find_used_rngs(lambda: env.reset(seed=FIRST_SEED))
        step_rngs = find_used_rngs(run_steps)
    if step_rngs:
        yield (
            f"{task.env_id} draws from {step_rngs} global generator in `step`, so results depend on the number of "
            "worker processes (--threads). Draw from self.np_random."
        )
    elif reset_rngs:
        yield (
            f"{task.env_id} draws from {reset_rngs} global generator in `reset`, so `seed` determines an episode only "
            "in programs that also seed that generator, as the scripts do. Draw from self.np_random."
        )


def check_shared_state(task: Task, action: Any) -> Iterator[str]:
    """Compare the same first step taken alone, and taken after a second instance has been reset and stepped."""

    def take_first_step(env: FlatEnv, other_env: FlatEnv | None = None) -> bytes:
        env.reset(seed=FIRST_SEED)
        if other_env:
            other_env.reset(seed=FIRST_SEED + 1)
            other_env.step(action)
        random.seed(0)  # Global generators are reported separately.
        np.random.seed(0)
        return env.step(action)[0].tobytes()

    with FlatEnv(task) as env:
        outcomes = {take_first_step(env) for _ in range(REPEAT_COUNT)}
        other_env = None
        with contextlib.suppress(Exception):  # The scripts report a single-instance environment themselves.
            other_env = FlatEnv(task)
        if other_env is None:
            return
        with other_env:
            disturbed_outcomes = {take_first_step(env, other_env) for _ in range(REPEAT_COUNT)}
    if len(outcomes) == 1 and outcomes.isdisjoint(disturbed_outcomes):
        yield f"Instances of {task.env_id} share simulator state. Use --n-envs 1."
