"""An environment's spaces and time limit, and the encoding of observations and actions for them.

This does not use the scripts' Task, which would import torch.
"""

import ast
import contextlib
import math
import os
import sys
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .arrays import ConversionError, check_size


class EnvInfo:
    """Creates the environment once, and neither resets nor steps it."""

    def __init__(self, env_id: str, env_kwargs: list[str]) -> None:
        sys.path.append(os.getcwd())  # Finds the module of module:Env-v0.
        with contextlib.suppress(ImportError):
            import mujoco

            mujoco.set_mju_user_warning(lambda _: None)  # The default handler writes a log to the working directory.
        try:
            with warnings.catch_warnings(action="ignore"):  # The recording determines the version, even an old one.
                env: Any = gym.make(env_id, **dict(map(parse_kwarg, env_kwargs)))
        except (gym.error.Error, ImportError, ValueError, TypeError) as error:
            raise ConversionError(
                f"cannot create {env_id}: {' '.join(str(error).split()):.300}\n"
                "--env-id takes a Gymnasium id, module:Env-v0 or none, and --env-kwargs takes NAME=VALUE."
            ) from None
        env.close()
        self.time_limit = env.spec.max_episode_steps
        self.obs_space, self.action_space = env.observation_space, env.action_space
        if self.action_space.shape is None or not self.obs_space.is_np_flattenable:
            raise ConversionError(f"{env_id} must have array actions and flattenable observations. Add a wrapper.")
        self.obs_components = get_components(self.obs_space)
        raw_width = sum(math.prod(space.shape) for space in self.obs_components.values())
        self.obs_widths = (raw_width, spaces.flatdim(self.obs_space))  # Discrete components are raw or one-hot.
        self.action_categories = get_categories(self.action_space)
        action_width = math.prod(self.action_space.shape)
        self.action_widths = (action_width, sum(map(len, self.action_categories)) or action_width)


def parse_kwarg(pair: str) -> tuple[str, Any]:
    name, text = pair.split("=", 1)
    with contextlib.suppress(ValueError, SyntaxError):
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    return name, text


def get_components(space: Any, path: str = "") -> dict[str, Any]:
    """The leaves of Dict and Tuple spaces by path, such as "/goal/0", in Gymnasium's order."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {path: space}
    children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return {name: leaf for key, child in children for name, leaf in get_components(child, f"{path}/{key}").items()}


def get_categories(space: Any) -> list[range]:
    """The values of each component of a discrete space. A Box has none."""
    if isinstance(space, spaces.Box):
        return []
    if isinstance(space, spaces.MultiBinary):
        return [range(2)] * math.prod(space.shape)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return [range(start, start + size) for start, size in zip(np.ravel(space.start), np.ravel(sizes), strict=True)]


def to_float(values: np.ndarray) -> np.ndarray:
    """float64 is preserved, because float32 cannot resolve small changes of a large value such as a latitude."""
    return values.astype(np.result_type(values.dtype, np.float32), copy=False)


def to_categories(rows: np.ndarray, categories: list[range], role: str) -> np.ndarray:
    for column, values in zip(rows.T, categories, strict=True):
        if not (is_valid := np.isin(column, values)).all():
            raise ConversionError(
                f"its {role} contain {column[is_valid.argmin()]:g}, but the environment's are integers from "
                f"{values[0]} to {values[-1]}. Check --env-id and --{role}."
            )
    return rows.astype(np.int64)


def decode_actions(rows: np.ndarray, env: EnvInfo) -> np.ndarray:
    """One column per component of a discrete action. Padding, which is -1 or an all-zero one-hot row, becomes NaN."""
    if not env.action_categories:
        return rows
    starts = np.array([values.start for values in env.action_categories])
    if rows.shape[1] == env.action_widths[0]:
        return np.where((rows == -1) & (starts >= 0), np.nan, rows)
    rows = np.nan_to_num(rows)
    blocks = np.split(rows, np.cumsum([len(values) for values in env.action_categories])[:-1], axis=1)
    if not np.isin(rows, (0, 1)).all() or any((block.sum(1) > 1).any() for block in blocks):
        raise ConversionError(
            f"its actions have {rows.shape[1]} columns, but are not one-hot. They may be probabilities or logits.\n"
            "Check --env-id, or select the actions that were taken with --actions."
        )
    return starts + np.column_stack([np.where(block.any(1), block.argmax(1), np.nan) for block in blocks])


def encode_actions(rows: np.ndarray, env: EnvInfo | None) -> np.ndarray:
    """Without an environment, a single column of integers is a Discrete action."""
    if env is None and rows.shape[1] == 1 and (rows == np.floor(rows)).all():
        return rows[:, 0].astype(np.int64)
    if env is None or not env.action_categories:
        return to_float(rows)
    return to_categories(rows, env.action_categories, "actions").reshape(-1, *env.action_space.shape)


def encode_observations(rows: np.ndarray, env: EnvInfo | None) -> np.ndarray:
    """Gymnasium's flattened rows, except that a Discrete observation stays an integer."""
    if env is None and rows.dtype.kind != "f":
        return rows.astype(np.int64)
    if env is None or rows.shape[1] == env.obs_widths[1]:
        return to_float(rows)
    if isinstance(env.obs_space, spaces.Discrete):
        return to_categories(rows, get_categories(env.obs_space), "observations")[:, 0]
    check_size(4 * len(rows) * env.obs_widths[1])
    offsets = np.cumsum([math.prod(space.shape) for space in env.obs_components.values()])
    blocks = []
    for space, block in zip(env.obs_components.values(), np.split(rows, offsets[:-1], axis=1), strict=True):
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            categories = get_categories(space)
            columns = to_categories(block, categories, "observations").T
            blocks += [np.equal.outer(column, values) for column, values in zip(columns, categories, strict=True)]
        else:
            blocks.append(block)
    return to_float(np.hstack(blocks))
