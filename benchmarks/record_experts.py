"""Record the published experts that the results use. Only weights are read: no code in their files is run.

git clone --depth 1 https://github.com/DLR-RM/rl-trained-agents
git clone --depth 1 https://github.com/berkeleydeeprlcourse/homework
python benchmarks/record_experts.py --zoo rl-trained-agents --homework homework --out demos
"""

import functools
import io
import pickle
import sys
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np
import torch
import torch.nn.functional as F
import tyro

FIRST_SEED = 5000  # Episode i starts from seed FIRST_SEED + i, which evaluation does not use.
Policy = Callable[[np.ndarray], np.ndarray]


class Expert(NamedTuple):
    source: str  # "zoo", "homework" or "gymnasium"
    path: str  # Relative to the source's clone
    n_episodes: int = 10


EXPERTS = {
    "suite/HalfCheetah-v4": Expert("zoo", "tqc/HalfCheetah-v3_1/HalfCheetah-v3.zip"),
    "suite/Hopper-v4": Expert("zoo", "tqc/Hopper-v3_1/Hopper-v3.zip"),
    "suite/Swimmer-v4": Expert("zoo", "tqc/Swimmer-v3_1/Swimmer-v3.zip"),
    "suite/BipedalWalker-v3": Expert("zoo", "ppo/BipedalWalker-v3_1/BipedalWalker-v3.zip"),
    "suite/LunarLanderContinuous-v3": Expert("zoo", "ppo/LunarLanderContinuous-v2_1/LunarLanderContinuous-v2.zip"),
    "suite/MountainCar-v0": Expert("zoo", "dqn/MountainCar-v0_1/MountainCar-v0.zip", 25),
    "suite/Ant-v4": Expert("homework", "hw1/experts/Ant-v2.pkl"),
    "suite/Humanoid-v4": Expert("homework", "hw1/experts/Humanoid-v2.pkl"),
    "suite/Reacher-v4": Expert("homework", "hw1/experts/Reacher-v2.pkl", 50),
    "suite/LunarLander-v3": Expert("gymnasium", "", 20),
    "gail-paper/HalfCheetah-v4": Expert("homework", "hw1/experts/HalfCheetah-v2.pkl"),
    "gail-paper/Hopper-v4": Expert("homework", "hw1/experts/Hopper-v2.pkl"),
    "gail-paper/Walker2d-v4": Expert("homework", "hw1/experts/Walker2d-v2.pkl"),
}
# The prefix of each algorithm's hidden layers, their activation, and the output layer, in Stable-Baselines3.
ZOO_LAYERS: dict[str, tuple[str, Callable, str]] = {
    "tqc": ("actor.latent_pi", F.relu, "actor.mu"),
    "ppo": ("mlp_extractor.policy_net", torch.tanh, "action_net"),
    "dqn": ("q_net.q_net", F.relu, "q_net.q_net.4"),
}


class PickledObject:
    """Replaces every class and function that a pickle names. It only stores the arguments and the state."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_array(self) -> np.ndarray:
        _, shape, dtype, is_fortran, data = self.state
        array = np.frombuffer(data, dtype.state[1] + dtype.args[0])
        return array.reshape(shape, order="F" if is_fortran else "C")


class InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return str.encode if (module, name) == ("_codecs", "encode") else PickledObject


def read_pickle(path: Path) -> Any:
    return InertUnpickler(io.BytesIO(path.read_bytes())).load()


def load_zoo_normalizer(path: Path) -> Policy:
    """VecNormalize's transformation of observations, if the agent has one."""
    if not path.exists():
        return lambda obs: obs
    state = read_pickle(path).state
    mean, variance = (state["obs_rms"].state[name].to_array() for name in ("mean", "var"))
    std = np.sqrt(variance + state["epsilon"])
    return lambda obs: np.clip((obs - mean) / std, -state["clip_obs"], state["clip_obs"])


def load_zoo_policy(path: Path) -> Policy:
    algo = path.parent.parent.name
    prefix, activation, output_layer = ZOO_LAYERS[algo]
    normalize = load_zoo_normalizer(path.with_suffix("") / "vecnormalize.pkl")
    with zipfile.ZipFile(path) as archive:
        weights = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)

    def apply_layer(name: str, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, weights[f"{name}.weight"].double(), weights[f"{name}.bias"].double())

    def act(obs: np.ndarray) -> np.ndarray:
        x = torch.tensor(normalize(obs), dtype=torch.float64)
        for index in (0, 2):
            x = activation(apply_layer(f"{prefix}.{index}", x))
        x = apply_layer(output_layer, x)
        if algo == "dqn":
            return x.argmax().numpy()
        return (x.tanh() if algo == "tqc" else x).numpy()  # These environments' action bounds are ±1.

    return act


def load_homework_policy(path: Path) -> Policy:
    network = read_pickle(path)["GaussianPolicy"]
    mean, mean_square = (network["obsnorm"]["Standardizer"][name].to_array()[0] for name in ("mean_1_D", "meansq_1_D"))
    std = np.sqrt(np.maximum(0, mean_square - mean**2)) + 1e-6
    std[std < 1e-4] = np.inf  # Ignore columns that were constant in training: Humanoid's body masses have changed.
    hidden = network["hidden"]["FeedforwardNet"]
    layers = [layer["AffineLayer"] for layer in (*map(hidden.get, sorted(hidden)), network["out"])]
    *hidden_layers, (weight, bias) = [(layer["W"].to_array(), layer["b"].to_array().ravel()) for layer in layers]

    def act(obs: np.ndarray) -> np.ndarray:
        # Ant-v4 omits the contact forces that end the expert's input, so they are zero.
        x = (np.pad(obs, (0, len(mean) - len(obs))) - mean) / std
        for hidden_weight, hidden_bias in hidden_layers:
            x = np.tanh(x @ hidden_weight + hidden_bias)
        return x @ weight + bias

    return act


def load_expert(expert: Expert, clone: Path, env: gym.Env) -> Policy:
    if expert.source == "zoo":
        return load_zoo_policy(clone / expert.path)
    if expert.source == "homework":
        return load_homework_policy(clone / expert.path)
    from gymnasium.envs.box2d.lunar_lander import heuristic

    return functools.partial(heuristic, env)


def record_episode(env: gym.Env, policy: Policy, seed: int) -> dict:
    space = env.action_space
    obs, _ = env.reset(seed=seed)
    observations, actions, rewards = [obs], [], []
    terminated = truncated = False
    while not (terminated or truncated):
        action: Any = policy(obs)
        if isinstance(space, gym.spaces.Box):
            action = action.clip(space.low, space.high).astype(space.dtype)
        else:
            action = int(action)
        obs, reward, terminated, truncated, _ = env.step(action)
        observations.append(obs)
        actions.append(action)
        rewards.append(reward)
    return {
        "observations": np.array(observations, np.float32),
        "actions": np.array(actions),
        "rewards": np.array(rewards, np.float32),
        "terminated": bool(terminated),
    }


def record_experts(
    zoo: Path | None = None,
    homework: Path | None = None,
    out: Path = Path("demos"),
    only: tuple[str, ...] = (),
    episodes: int | None = None,
) -> None:
    """Write deterministic episodes of each expert whose clone is given to OUT/NAME.pkl. Existing files are kept.

    Args:
        zoo: A clone of DLR-RM/rl-trained-agents.
        homework: A clone of berkeleydeeprlcourse/homework.
        out: The output directory.
        only: Names to record, such as suite/Hopper-v4 or gail-paper/Walker2d-v4 (default: all).
        episodes: Episodes per expert (default: 10 to 50, as in the results).
    """
    clones = {"zoo": zoo, "homework": homework, "gymnasium": Path()}
    if unknown := set(only) - set(EXPERTS):
        sys.exit(f"--only takes {', '.join(EXPERTS)}; got {', '.join(sorted(unknown))}.")
    if episodes is not None and episodes < 1:
        sys.exit(f"--episodes must be at least 1, got {episodes}.")
    for name in only or EXPERTS:
        expert, path = EXPERTS[name], out / f"{name}.pkl"
        clone = clones[expert.source]
        if clone is None or path.exists():
            print(f"{path}: skipped, because {'it exists' if path.exists() else f'--{expert.source} is not set'}.")
            continue
        with gym.make(path.stem) as env:
            policy = load_expert(expert, clone, env)
            recorded = [record_episode(env, policy, FIRST_SEED + i) for i in range(episodes or expert.n_episodes)]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps({"format_version": 1, "env_id": path.stem, "episodes": recorded}, protocol=4))
        print(f"{path}: {len(recorded)} episodes, return {np.mean([x['rewards'].sum() for x in recorded]):,.1f}")


def main() -> None:
    warnings.filterwarnings("ignore", ".*is out of date")
    mujoco.set_mju_user_warning(lambda text: "deprecated" in text or print(text, file=sys.stderr))
    try:
        tyro.cli(record_experts)
    except gym.error.DependencyNotInstalled:
        sys.exit("The Box2D environments need: pip install box2d pygame-ce")
    except (OSError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        sys.exit(f"{error}\n--zoo and --homework must be complete clones, and --out must be writable.")


if __name__ == "__main__":
    main()
