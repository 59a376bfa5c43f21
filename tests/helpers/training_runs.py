"""Train with a script in this process, and read its run directory."""

import contextlib
import importlib
import json
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import call_main, to_argv
from demonstrations import record_demo_file, record_episodes
from project_paths import ALGORITHMS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import REACH

# Flags for a run of about four iterations.
TINY_ROLLOUTS = {"total_steps": 256, "n_envs": 4, "n_steps": 16}
TINY_FLAGS = {
    "bc": {"total_steps": 2048},
    "bco": {"total_steps": 240, "pre_steps": 80, "alpha": 0.5, "n_envs": 4, "model_steps": 5, "policy_steps": 5},
    "gail": TINY_ROLLOUTS,
    "gaifo": TINY_ROLLOUTS,
    "airl": TINY_ROLLOUTS,
    "sqil": TINY_ROLLOUTS | {"n_updates": 2},
    "sac_expert": TINY_ROLLOUTS | {"n_updates": 2, "learning_starts": 64},
    "ppo_expert": TINY_ROLLOUTS,
}

# Flags for two iterations of one update each.
MINIMAL_ROLLOUTS = {"total_steps": 16, "n_envs": 2, "n_steps": 4, "batch_size": 16, "hidden": 16}
MINIMAL_FLAGS = {
    "bc": {"total_steps": 32, "batch_size": 16, "hidden": 16},
    "bco": {"total_steps": 16, "pre_steps": 8, "alpha": 1, "n_envs": 2, "model_steps": 1, "policy_steps": 1},
    **dict.fromkeys(["gail", "gaifo", "airl"], MINIMAL_ROLLOUTS | {"value_steps": 1, "discriminator_steps": 1}),
    "sqil": MINIMAL_ROLLOUTS | {"n_updates": 1},
    "sac_expert": MINIMAL_ROLLOUTS | {"n_updates": 1, "learning_starts": 8},
    "ppo_expert": MINIMAL_ROLLOUTS | {"n_updates": 1},
}

# Flags with which each script learns REACH and the other small environments.
LEARNING_ROLLOUTS = {"total_steps": 9600, "n_envs": 32, "n_steps": 10, "hidden": 32, "gamma": 0.8}
ADVERSARIAL_FLAGS = LEARNING_ROLLOUTS | {"batch_size": 128, "value_steps": 4, "discriminator_lr": 0.01, "lr": 0.01}
OFF_POLICY_FLAGS = {
    "n_envs": 16,
    "n_steps": 4,
    "n_updates": 4,
    "hidden": 32,
    "gamma": 0.8,
    "lr": 0.01,
    "batch_size": 64,
}
LEARNING_FLAGS = {
    "bc": {"total_steps": 25_600, "batch_size": 128, "hidden": 32},
    "bco": {
        "total_steps": 1500,
        "pre_steps": 1000,
        "alpha": 0.5,
        "model_steps": 100,
        "policy_steps": 100,
        "hidden": 32,
    },
    **dict.fromkeys(["gail", "gaifo", "airl"], ADVERSARIAL_FLAGS),
    "sqil": OFF_POLICY_FLAGS | {"total_steps": 3200},
    "sac_expert": OFF_POLICY_FLAGS | {"total_steps": 2560, "learning_starts": 320, "reward_scale": 1},
    "ppo_expert": LEARNING_ROLLOUTS | {"total_steps": 6400, "n_updates": 8, "lr": 0.01},
}
DISCRETE_LEARNING_FLAGS = {
    **{script: {"max_kl": 0.1, "penalty": 0.01, "entropy": 0.02} for script in ("gail", "gaifo")},
    "airl": {"max_kl": 0.1, "penalty": 0.01},
}


def run_script(script, run_dir, **flags):
    """Run the script's command line, by default on one CPU thread, and return its result.json."""
    default_flags = {"run_dir": run_dir, "threads": 1, "cuda": False, "n_evals": 1}
    call_main(script, *to_argv(**default_flags | flags))
    return json.loads((run_dir / "result.json").read_text())


def get_demo_flags(script, demos):
    return {"demos": demos} if script in ALGORITHMS else {"n_traj": 2}


def get_tiny_flags(script, demos, env_id=REACH):
    return {"env_id": env_id, "eval_episodes": 2} | get_demo_flags(script, demos) | TINY_FLAGS[script]


def run_tiny(script, run_dir, demos, env_id=REACH, **flags):
    """Train for a few iterations. The expert scripts ignore `demos`."""
    return run_script(script, run_dir, **get_tiny_flags(script, demos, env_id) | flags)


def get_minimal_flags(script, demos, env_id=REACH):
    return {"env_id": env_id, "eval_episodes": 0} | get_demo_flags(script, demos) | MINIMAL_FLAGS[script]


def run_minimal(script, run_dir, demos, env_id=REACH, **flags):
    """The cheapest run that trains at all. By default it is not evaluated."""
    return run_script(script, run_dir, **get_minimal_flags(script, demos, env_id) | flags)


def measure_learning(script, run_dir, env_id, **flags):
    """Train on episodes of 20 steps. Return the score on 20 seeds: 0 for a random policy, and 1 for the expert."""
    run_dir.mkdir(exist_ok=True)
    demo_flags = get_demo_flags(script, record_demo_file(run_dir / "demos.pkl", env_id, max_episode_steps=20))
    if not isinstance(gym.make(env_id).action_space, gym.spaces.Box):
        flags = DISCRETE_LEARNING_FLAGS.get(script, {}) | flags
    flags = {"env_id": env_id, "eval_episodes": 20} | demo_flags | LEARNING_FLAGS[script] | flags
    result = run_script(script, run_dir / "run", env_kwargs=["max_episode_steps=20"], **flags)
    expert_episodes = record_episodes(env_id, 20, seed=0, max_episode_steps=20)
    expert_return = np.mean([episode["rewards"].sum() for episode in expert_episodes])
    return (result["return_mean"] - result["random_return"]) / (expert_return - result["random_return"])


@contextlib.contextmanager
def call_before_each_iteration(script, callback):
    """Within this context, the script's runs call `callback(run, index)` before each iteration, from index 0."""
    module = importlib.import_module(script)

    class CallbackRun(module.Run):
        def iterate(self, *args, **kwargs):
            for index, progress in enumerate(super().iterate(*args, **kwargs)):
                callback(self, index)
                yield progress

    with mock.patch.object(module, "Run", CallbackRun):
        yield


def run_until_interrupted(script, run_dir, iteration_count, **flags):
    """Leave an unfinished run, as Ctrl-C does after the checkpoint of the first `iteration_count` iterations."""

    def interrupt(run, index):
        if index == iteration_count:
            raise KeyboardInterrupt

    with (
        mock.patch.object(importlib.import_module(script), "CHECKPOINT_INTERVAL", -1),
        call_before_each_iteration(script, interrupt),
        pytest.raises(SystemExit, match="130"),
    ):
        run_script(script, run_dir, **flags)


def seed_iteration(run, index):
    """A callback that makes each iteration's random numbers independent of where the run was resumed."""
    torch.manual_seed(run.step)


def get_episodic_flags(script, demos, iteration_count):
    """Flags with which every iteration is one whole episode of REACH, so that resuming interrupts no episode."""
    flags = get_minimal_flags(script, demos) | {"batch_size": 20, "total_steps": 20 * iteration_count}
    if script == "bc":
        return flags
    if script == "bco":
        return flags | {"n_envs": 1, "pre_steps": 20, "alpha": 1}
    return flags | {"n_envs": 1, "n_steps": 20}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def load_weights(run_dir):
    """All tensors of the saved policy, as one float64 vector."""
    state_dict = torch.load(run_dir / "policy.pt", weights_only=True)["weights"]
    return torch.cat([tensor.flatten().double() for tensor in state_dict.values()])


def read_scalars(run_dir):
    """The TensorBoard scalars, as {tag: {step: value}}."""
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
