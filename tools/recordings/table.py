"""The table to which every layout is reduced."""

import functools

import numpy as np

from .arrays import ConversionError
from .fields import END_ROLES, FLAG_ROLES, get_option


class Table(dict[str, np.ndarray]):
    """Columns of equal length, by role. The converter adds these Boolean columns:

    group_ends: the last row of each group, which is an episode if `groups_are_episodes`, or else one environment.
    episode_ends: the last row of each episode.
    interruptions: the episode ends that are known not to be terminations.
    unknown_finals: the rows of the episodes whose final observation was not recorded.
    """

    groups_are_episodes = False

    @functools.cached_property
    def notes(self) -> list[str]:
        """The lines of the report about dropped or reordered rows."""
        return []

    @property
    def row_count(self) -> int:
        return len(self["group_ends"])

    def get_flags(self, *roles: str) -> np.ndarray:
        """The rows where any of the given columns is set. A missing column is never set."""
        return np.any([self.get(role, np.zeros(self.row_count, bool)) for role in roles], axis=0)

    def select_rows(self, indices: np.ndarray) -> None:
        self.update({role: column[indices] for role, column in self.items()})

    def find_continued_rows(self, stride: int = 1) -> np.ndarray:
        """The rows whose next observation is the observation `stride` rows later."""
        matches = are_equal_rows(self["next_observations"][:-stride], self["observations"][stride:])
        return np.append(matches, np.zeros(self.row_count - len(matches), bool))

    def decode_flags(self) -> None:
        if "step_types" in self:  # dm_env and TF-Agents
            self.setdefault("starts", self["step_types"] == 0)
            self.setdefault("ends", self.pop("step_types") == 2)
        is_padding = np.isnan(self["actions"]).all(1) if "actions" in self else False
        for role in [role for role in FLAG_ROLES if role in self]:
            values = np.where(is_padding & np.isnan(self[role]), float(role == "not_dones"), self[role])
            is_binary = (values == 0) | (values == 1)
            is_valid = values == np.floor(values) if role in END_ROLES else is_binary
            if not is_valid.all():
                raise ConversionError(
                    f"its {role} contain {values[is_valid.argmin()]:g} at row {is_valid.argmin()}, but must be 0 or 1. "
                    f"Check {get_option(role)}."
                )
            self[role] = values != 0
            if not is_binary.all():  # Nonzero codes mark the ends, but their meanings differ between tools.
                self["ends"] = self.pop(role) | (self.get("ends", 0) != 0)
        if "not_dones" in self:
            self.setdefault("dones", ~self.pop("not_dones"))


def are_equal_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left.dtype != right.dtype:  # One may have been rounded to float32.
        left, right = left.astype(np.float32), right.astype(np.float32)
    return (left == right).all(-1)


def get_lengths(ends: np.ndarray) -> np.ndarray:
    return np.diff(np.flatnonzero(ends), prepend=-1)
