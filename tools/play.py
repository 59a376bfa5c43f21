"""Evaluate any script's policy.pt on plain Gymnasium, and record a video.

python tools/play.py runs/my-run --episodes 10 --video cheetah.mp4
"""

import ast
import contextlib
import itertools
import math
import os
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, flatdim, flatten

# Programs import load_policy from here, so only main() changes sys.path, and the other tools are imported where used.
if TYPE_CHECKING or not __package__:
    from policy_file import LeafSpace, SavedPolicy, load_policy
else:
    from .policy_file import LeafSpace, SavedPolicy, load_policy

DEFAULT_HORIZON = 10_000  # For environments without a time limit, as in the scripts.
MAX_RANDOM_WIDTH = 100  # As in the scripts, wider action bounds count as unbounded.
MAX_VIDEO_FPS = 25


@dataclass
class Args:
    """Evaluate a policy on plain Gymnasium, acting deterministically."""

    policy: tyro.conf.Positional[Path]  # a policy.pt, or its run directory
    env_id: str | None = None  # another environment with the same spaces (default: the run's)
    # NAME=VALUE arguments of the environment's constructor, which override the run's
    env_kwargs: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]] = ()
    obs_noise: float = 0.0  # standard deviation of Gaussian noise added to Box observations, in their own units
    random_actions: float = 0.0  # fraction of the actions to replace by random ones; 1 plays a random policy
    episodes: int = 10  # number of episodes
    seed: int = 0  # seed of the first episode; 0 gives the episodes of the run's final evaluation
    demos: Path | None = None  # demonstration file to compare the visited states with
    figure: Path | None = None  # new image file for that comparison
    video: Path | None = None  # new .mp4 or .gif file for the first episode
    video_seconds: float = 10.0  # maximum length of the video


class Step(NamedTuple):
    obs: np.ndarray  # The flat observation before the action.
    reward: float
    success: bool | None


def check_args(args: Args) -> None:
    from shared_blocks import check_input

    check_input(args.episodes >= 1, f"--episodes must be at least 1, got {args.episodes}.")
    check_input(args.seed >= 0, f"--seed must be at least 0, got {args.seed}.")
    check_input(0 <= args.obs_noise < math.inf, f"--obs-noise must be in [0, inf), got {args.obs_noise}.")
    check_input(0 <= args.random_actions <= 1, f"--random-actions must be in [0, 1], got {args.random_actions}.")
    check_input(0 < args.video_seconds < math.inf, f"--video-seconds must be in (0, inf), got {args.video_seconds}.")
    if args.video:
        is_valid = args.video.suffix.lower() in (".mp4", ".gif") and not args.video.exists()
        check_input(is_valid, f"--video must be a new .mp4 or .gif file, got {args.video}.")
    if args.figure:
        check_input(args.demos, "--figure needs --demos to compare with.")
        check_input(not args.figure.exists(), f"--figure must be a new image file, and {args.figure} exists.")


def get_training_kwargs(policy: SavedPolicy) -> dict[str, Any]:
    """The arguments of gym.make that recreate the run's environment, as far as they are Python literals."""
    from shared_blocks import parse_kwarg

    kwargs = dict(map(parse_kwarg, policy.env_kwargs))
    for name, text in policy.spec_kwargs.items():
        with contextlib.suppress(ValueError, SyntaxError):
            kwargs[name] = ast.literal_eval(text)
    if policy.horizon:
        kwargs["max_episode_steps"] = policy.horizon
    return kwargs


def find_env_differences(policy: SavedPolicy, spec: Any, overrides: dict) -> list[str]:
    """The wrappers and arguments that the run's environment had, and that `spec` lacks."""

    def strip_addresses(text: str) -> str:
        return re.sub(r" at 0x\w+", "", text)

    wrappers = [wrapper.name for wrapper in spec.additional_wrappers]
    differences = [name for name in policy.wrappers if name not in wrappers]
    for name, text in policy.spec_kwargs.items():
        if name not in overrides and strip_addresses(repr(spec.kwargs.get(name))) != strip_addresses(text):
            differences.append(f"{name}={' '.join(text.split()):.60}")
    return differences


def make_env(args: Args, policy: SavedPolicy) -> gym.Env:
    from shared_blocks import parse_kwarg, wrap_errors

    env_id = args.env_id or policy.env_id
    if env_id == "none":
        raise ValueError("This policy was trained with --env-id none. Set --env-id to an environment to play it on.")
    pairs = list(itertools.chain(*args.env_kwargs))
    with wrap_errors(f"Cannot create {env_id} with --env-kwargs {pairs}"):
        overrides = dict(map(parse_kwarg, pairs))
        if args.video:
            overrides["render_mode"] = "rgb_array"
        kwargs = (get_training_kwargs(policy) if env_id == policy.env_id else {}) | overrides
        env: Any = gym.make(env_id, **kwargs)
    if not args.env_id and (differences := find_env_differences(policy, env.spec, overrides)):
        env.close()
        raise ValueError(
            f"The script's make_env added {', '.join(differences)} to {env_id}, which play.py cannot recreate.\n"
            f"Register that environment and set --env-id to its id, or set --env-id {env_id} to play without them."
        )
    if args.video:
        select_tracking_camera(env.unwrapped)
    if env.spec and env.spec.max_episode_steps:
        return env
    return gym.wrappers.TimeLimit(env, max(DEFAULT_HORIZON, policy.horizon or 0))


def matches_action_space(policy: SavedPolicy, space: Any) -> bool:
    from shared_blocks import serialize_space

    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return False
    leaf = LeafSpace((), *serialize_space(space))
    if leaf.size != policy.action_space.size or (leaf.kind != "Box") != policy.is_discrete:
        return False
    pairs = zip(policy.action_categories, leaf.get_categories(), strict=True)
    if policy.env_id == "none":  # Demonstrations need not contain every action.
        return all(set(known) <= set(possible) for known, possible in pairs)
    return all(np.array_equal(known, possible) for known, possible in pairs)


def adapt_to_env(policy: SavedPolicy, env: gym.Env) -> Callable[[Any], Any]:
    """The policy as a function of this environment's observations. Raises ValueError if their spaces differ."""
    if matches_action_space(policy, env.action_space):
        has_same_size = flatdim(env.observation_space) == policy.obs_dim
        if policy.obs_leaves and (has_same_size or policy.env_id == "none"):  # Demonstrations may omit keys.
            with contextlib.suppress(ValueError):
                policy(env.observation_space.sample())
                return policy
        is_flat = not policy.obs_leaves or not policy.obs_leaves[0].keys
        if has_same_size and (is_flat or isinstance(env.observation_space, Box)):
            return lambda obs: policy.act(np.asarray(flatten(env.observation_space, obs)))
    action_space = " ".join(str(env.action_space).split())  # Long bounds print on several lines.
    raise ValueError(
        f"The policy is for {policy.env_id}, with obs_dim {policy.obs_dim} and {policy.action_space.kind} actions of "
        f"size {sum(map(len, policy.action_categories)) or policy.action_space.size}. "
        f"This environment has obs_dim {flatdim(env.observation_space)} and {action_space}.\n"
        "If the script's make_env adds a wrapper, register the wrapped environment and set --env-id to its id."
    )


def sample_random_action(policy: SavedPolicy, rng: np.random.Generator) -> Any:
    """Uniform within the action bounds, or within the policy's action range where they are unbounded."""
    if policy.is_discrete:
        return policy.to_env_action(np.array([rng.choice(values) for values in policy.action_categories]))
    low, high = policy.action_bounds
    low, high = np.where(high < low + MAX_RANDOM_WIDTH, policy.action_bounds, policy.action_range.clip(low, high))
    return policy.to_env_action(rng.uniform(low, high, policy.action_space.size))


def make_actor(policy: SavedPolicy, env: gym.Env, args: Args) -> Callable:
    """A function from an observation and the episode's generator to an action, with the noise that `args` sets."""
    act, space = adapt_to_env(policy, env), env.action_space
    if args.obs_noise and not isinstance(env.observation_space, Box):
        raise ValueError(f"--obs-noise needs Box observations, got {type(env.observation_space).__name__}.")

    def get_action(obs: Any, rng: np.random.Generator) -> Any:
        if args.random_actions and rng.random() < args.random_actions:
            action = sample_random_action(policy, rng)
        else:
            action = act(obs + rng.normal(0, args.obs_noise, obs.shape) if args.obs_noise else obs)
        if isinstance(space, gym.spaces.Discrete):
            return np.asarray(action).item()
        action = np.reshape(action, space.shape or ())
        if isinstance(space, Box):  # The policy may come from another environment, or from none.
            action = action.clip(space.low, space.high)
        return np.asarray(action, space.dtype)

    return get_action


def play_episode(env: gym.Env, actor: Callable, seed: int) -> Iterator[Step]:
    random.seed(seed)  # Some simulators draw from the global generators.
    np.random.seed(seed % 2**32)
    rng = np.random.default_rng(seed)
    obs, _ = env.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
        flat_obs = np.array(flatten(env.observation_space, obs), float)
        obs, reward, terminated, truncated, info = env.step(actor(obs, rng))
        success = info.get("is_success", info.get("success"))
        yield Step(flat_obs, float(reward), None if success is None else bool(np.all(success)))


def report_success(episodes: list[list[Step]]) -> None:
    if all(step.success is None for steps in episodes for step in steps):
        return
    final_rate = np.mean([bool(steps[-1].success) for steps in episodes])
    any_step_rate = np.mean([any(step.success for step in steps) for steps in episodes])
    suffix = f", and {any_step_rate:.0%} at some step" if any_step_rate > final_rate else ""
    print(f"Success {final_rate:.0%} at the last step{suffix}.")


def read_demo_states(path: Path, env: gym.Env) -> list[np.ndarray]:
    """Each episode's observations without the final one, which a played episode also omits."""
    from diagnostics.states import read_episodes
    from shared_blocks import read_demo_file

    episodes = read_episodes(path, read_demo_file(path), env.observation_space)
    return [episode.obs[: max(1, len(episode.obs) - 1)] for episode in episodes]


def report_distance(episodes: list[list[Step]], demo_states: list[np.ndarray], figure_path: Path | None) -> None:
    from diagnostics.states import compute_distances

    policy_states = np.array([step.obs for steps in episodes for step in steps])
    distance, split_distance = compute_distances(policy_states, demo_states)
    reference = "they contain one episode" if split_distance is None else f"between their halves, {split_distance:.3f}"
    summary = f"Distance to the demonstrations {distance:.3f}; {reference}."
    print(summary)
    if figure_path:
        from diagnostics.figures import plot_comparison, save_figure

        save_figure(plot_comparison(policy_states, np.concatenate(demo_states)), summary, figure_path)


def select_tracking_camera(env: Any) -> None:
    """Gymnasium's default MuJoCo camera is fixed, so the robot leaves the frame."""
    if hasattr(env, "mujoco_renderer") and not {"camera_id", "camera_name"} & set(env.spec.kwargs):
        names = [env.model.camera(i).name for i in range(env.model.ncam)]
        env.mujoco_renderer.camera_id = names.index("track") if "track" in names else -1


def record_video(env: gym.Env, steps: Iterator[Step], path: Path, seconds: float) -> None:
    """Render `steps` as they are played, in real time."""
    import imageio.v2 as imageio

    step_rate = env.metadata.get("render_fps") or MAX_VIDEO_FPS
    steps_per_frame = math.ceil(step_rate / MAX_VIDEO_FPS)
    rendered_steps = itertools.islice(steps, 0, math.ceil(seconds * step_rate), steps_per_frame)
    frames: list = [np.array(env.render()) for _ in rendered_steps]
    options: dict[str, Any] = {"fps": step_rate / steps_per_frame, "macro_block_size": 2}
    if path.suffix.lower() == ".gif":
        options = {"duration": 1000 * steps_per_frame / step_rate, "loop": 0}
    path.parent.mkdir(parents=True, exist_ok=True)
    imageio.mimwrite(path, frames, **options)
    print(f"Video: {path}")


def play_policy(args: Args) -> None:
    check_args(args)
    policy = load_policy(args.policy)
    with make_env(args, policy) as env:
        actor = make_actor(policy, env, args)
        demo_states = read_demo_states(args.demos, env) if args.demos else []
        episodes = [list(play_episode(env, actor, args.seed + i)) for i in range(args.episodes)]
        returns = np.array([sum(step.reward for step in steps) for steps in episodes])
        env_id = args.env_id or policy.env_id
        print(f"Return {returns.mean():,.1f} ± {returns.std():,.1f} over {args.episodes} episodes of {env_id}.")
        report_success(episodes)
        if demo_states:
            report_distance(episodes, demo_states, args.figure)
        if args.video:
            record_video(env, play_episode(env, actor, args.seed), args.video, args.video_seconds)


def main() -> None:
    args = tyro.cli(Args)
    if sys.platform == "linux" and args.video:
        os.environ.setdefault("MUJOCO_GL", "egl")  # EGL needs no display. MuJoCo reads this on import.
    import mujoco

    sys.path += [str(Path(__file__).parent), os.getcwd()]  # The second is for --env-id module:Env-v0.
    warnings.filterwarnings("ignore", ".*is out of date")
    torch.set_num_threads(1)  # One observation per call is too little work for more threads.
    mujoco.set_mju_user_warning(lambda text: "deprecated" in text or print(text, file=sys.stderr))
    from shared_blocks import Refusal

    try:
        play_policy(args)
    except (Refusal, ValueError, ImportError, OSError, gym.error.Error) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
