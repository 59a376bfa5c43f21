"""Assign roles, such as observations and actions, to a recording's named arrays."""

import fnmatch
import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

from .arrays import ConversionError, format_names, get_first_item, get_natural_sort_key, get_shape, is_sequence
from .environment import EnvInfo

# Other tools' names for each role. Case, separators and a plural s are ignored.
SPELLINGS = {
    "observations": "observation obs ob state",
    "next_observations": "next_observation next_obs next_ob next_state observation_next obs_next state_next "
    "new_observation new_obs new_state obs_tp1",
    "actions": "action act acs ac",
    "rewards": "reward rew next_reward",
    "terminals": "terminal terminated termination is_terminal is_terminated next_terminated",
    "timeouts": "timeout truncated truncation is_truncated next_truncated timelimit_truncated",
    "dones": "done is_done next_done",
    "not_dones": "not_done",
    "ends": "episode_terminal episode_end end_of_episode episode_done is_last last",
    "starts": "episode_start new_episode is_first first",
    "step_types": "step_type",
    "episode_ids": "episode episode_index episode_id episode_idx episode_number episode_num ep ep_id eps_id "
    "traj traj_id traj_index trajectory trajectory_id trajectory_index",
    "env_ids": "env_index env_idx env_id env",
    "step_numbers": "step timestep step_index step_id frame_index t",
    "lengths": "length episode_length ep_len ep_length traj_length traj_len",
    "indices": "indices",
    "returns": "episode_return ep_ret",
}
ROLES = {word.replace("_", ""): role for role, words in SPELLINGS.items() for word in words.split()}
VECTOR_ROLES = ("observations", "next_observations", "actions")  # These may span several arrays.
END_ROLES = ("terminals", "timeouts", "dones", "ends")
FLAG_ROLES = (*END_ROLES, "not_dones", "starts", "step_types")
LABEL_ROLES = ("episode_ids", "env_ids", "step_numbers")
PER_EPISODE_ROLES = ("lengths", "indices", "returns")
METADATA_NAME = re.compile(r"(^|/)(infos?|metadata|timestamps?|time|index|task_index|column 0)(/|$)", re.IGNORECASE)
NUMBERED_NAME = re.compile(r"(.*?)[ _.\[-]*(\d+)\]?")

NamedArrays = dict[str, Any]
Fields = dict[str, NamedArrays]  # By role.


class ParsedName(NamedTuple):
    """data/obs/goal has the parent "data", the stem "obs" and the suffix "/goal". obs3 has the suffix "3"."""

    role: str
    parent: str
    stem: str
    suffix: str


def get_role(word: str) -> str | None:
    letters = re.sub(r"[\s_./-]", "", word.lower())
    return ROLES.get(letters) or (ROLES.get(letters.removesuffix("s")) if len(letters) > 2 else None)


def get_option(role: str) -> str:
    return "--terminals" if "dones" in role else "--" + role.replace("_", "-")


def parse_name(name: str) -> ParsedName | None:
    if METADATA_NAME.search(name):
        return None
    words = re.sub(r"\b(next|TimeLimit)[./]", r"\1_", name).split("/")
    for depth, word in enumerate(words):
        parent = "/".join(words[:depth])
        suffix = "".join(f"/{key}" for key in words[depth + 1 :])
        if (role := get_role(word)) and (role in VECTOR_ROLES or not suffix):
            return ParsedName(role, parent, word, suffix)
        if (match := NUMBERED_NAME.fullmatch(word)) and (role := get_role(match[1])) in VECTOR_ROLES and not suffix:
            return ParsedName(role, parent, match[1].lower(), match[2])
        stem, _, key = word.partition(".")
        if key and (role := get_role(stem)) in VECTOR_ROLES:
            return ParsedName(role, parent, stem, f"/{key}{suffix}")
    return None


def is_text(value: Any) -> bool:
    return is_text(get_first_item(value)) if is_sequence(value) else isinstance(value, str | bytes | None)


def are_unnamed_columns(arrays: NamedArrays) -> bool:
    return all(name.isdigit() for name in arrays) and len(set(map(get_shape, arrays.values()))) == 1


def describe_arrays(arrays: NamedArrays) -> str:
    if len(arrays) > 1 and are_unnamed_columns(arrays):
        return f"{len(arrays)} unnamed columns"
    return format_names(f"{name} {get_shape(value)}" for name, value in arrays.items())


def match_patterns(patterns: tuple[str, ...], arrays: NamedArrays, role: str) -> list[str]:
    """Each pattern is a name, a parent of names, a wildcard, an index, or a slice such as 0:4."""
    names = []
    for pattern in patterns:
        if pattern in arrays:
            matches = [pattern]
        elif bounds := re.fullmatch(r"(\d*):(\d*)", pattern):
            matches = list(arrays)[int(bounds[1] or 0) : int(bounds[2] or len(arrays))]
        elif pattern.isdigit():
            matches = list(arrays)[int(pattern) : int(pattern) + 1]
        else:
            wildcards = (pattern, f"{pattern}[./]*", f"*/{pattern}", f"*/{pattern}/*")
            matches = [name for name in arrays if any(fnmatch.fnmatchcase(name, wildcard) for wildcard in wildcards)]
        if not matches:
            raise ConversionError(f"{get_option(role)} {pattern} matches nothing in {describe_arrays(arrays)}.")
        names += matches
    if len(names) > 1 and role not in VECTOR_ROLES:
        raise ConversionError(f"{get_option(role)} takes one array, but matches {format_names(names)}.")
    return names


def order_components(role: str, names: dict[str, str], obs_suffixes: list[Any], env: EnvInfo | None) -> list[str]:
    """The arrays of one role in column order. `names` maps each suffix to its name."""
    if role == "next_observations" and "" not in names:
        if all(suffix in names for suffix in obs_suffixes):
            return [names[suffix] for suffix in obs_suffixes]
        if len(names) > 1:
            return []
    suffixes = sorted(names, key=get_natural_sort_key)
    are_consecutive = all(map(str.isdigit, suffixes)) and int(suffixes[-1]) - int(suffixes[0]) == len(suffixes) - 1
    are_keys = role == "observations" and all(suffix.startswith("/") for suffix in suffixes)
    if len(names) == 1 or are_consecutive or (are_keys and env is None):
        return [names[suffix] for suffix in suffixes]
    if are_keys and env and env.obs_components.keys() <= names.keys():
        return [names[suffix] for suffix in env.obs_components]
    raise ConversionError(
        f"its {role} are in several arrays: {format_names(names.values())}.\n"
        f"List those to use after {get_option(role)}, in the order of the environment's columns."
    )


def find_unnamed_observations(arrays: NamedArrays, unknown: NamedArrays, env: EnvInfo | None, has_actions: bool) -> Any:
    """A bare matrix is the observations if it has their width, or if the actions are elsewhere."""
    example = "--observations NAME --actions NAME"
    if are_unnamed_columns(unknown):
        if has_actions or (env and len(unknown) in env.obs_widths):
            return list(unknown)
        if env and len(unknown) == env.obs_widths[0] + env.action_widths[0]:
            example = f"--observations 0:{env.obs_widths[0]} --actions {env.obs_widths[0]}:{len(unknown)}"
    for value in unknown.values():
        if isinstance(value, ConversionError):
            raise value
    raise ConversionError(
        f"it has no observations under a known name. It contains {describe_arrays(arrays)}.\n"
        f"Select the arrays, as in {example}"
    )


def assign_roles(arrays: NamedArrays, patterns: dict[str, tuple[str, ...]], env: EnvInfo | None) -> Fields:
    """`patterns` holds the command-line selections, which take precedence. ("none",) omits a role."""
    selected = {role: match_patterns(names, arrays, role) for role, names in patterns.items() if names != ("none",)}
    used = {name for names in selected.values() for name in names}
    parsed_names = {name: parsed for name in arrays if (parsed := parse_name(name))}
    unknown = {name: value for name, value in arrays.items() if name not in used and name not in parsed_names}
    unknown = {name: value for name, value in unknown.items() if not METADATA_NAME.search(name) and not is_text(value)}
    candidates: dict[str, Any] = defaultdict(lambda: defaultdict(dict))  # role -> (parent, stem) -> suffix -> name
    for name, (role, parent, stem, suffix) in parsed_names.items():
        is_media_path = suffix.startswith("/") and is_text(arrays[name])
        is_scalar_label = role in LABEL_ROLES and not get_shape(arrays[name])
        if name not in used and not is_media_path and not is_scalar_label:
            candidates[role][parent, stem][suffix] = name

    def has_obs_width(names: dict[str, str]) -> bool:
        width = sum(math.prod(get_shape(arrays[name])[-1:]) for name in names.values())
        return env is not None and not {width, len(names)}.isdisjoint(env.obs_widths)

    if "observations" not in selected and not candidates["observations"]:
        selected["observations"] = find_unnamed_observations(arrays, unknown, env, "actions" in patterns)
    omits_dones = ("none",) in (patterns.get("terminals"), patterns.get("ends"))
    for role in SPELLINGS:  # The observations come first, and the other roles must share their parent.
        if role in selected or role in patterns or (role == "dones" and omits_dones):
            continue
        obs_names = [parsed_names.get(name) for name in selected.get("observations", ())]
        if role == "observations":
            groups = {key: names for key, names in candidates[role].items() if has_obs_width(names)} or candidates[role]
        else:
            parent = obs_names[0].parent if obs_names[0] else selected["observations"][0].rpartition("/")[0]
            groups = {key: names for key, names in candidates[role].items() if key[0] == parent}
        if len(groups) > 1 and role in (*VECTOR_ROLES, "rewards", "terminals", "timeouts", "dones", "episode_ids"):
            stems = format_names("/".join(key).lstrip("/") for key in groups)
            raise ConversionError(f"its {role} could be any of {stems}. Select one with {get_option(role)}.")
        if names := next(iter(groups.values()), None):
            if role == "observations" and names.keys() == {"", "2"}:  # Spinning Up's obs and obs2
                candidates["next_observations"][next(iter(groups))] = {"": names.pop("2")}
            selected[role] = order_components(role, names, [name and name.suffix for name in obs_names], env)

    fields = {role: {name: arrays[name] for name in names} for role, names in selected.items() if names}
    if "actions" not in fields and "actions" not in patterns:
        check_actions_are_absent(fields["observations"], unknown)
    return fields


def check_actions_are_absent(observations: NamedArrays, unknown: NamedArrays) -> None:
    """A recording may lack actions, but an unknown array with a row per step could be them."""
    row_count = sum(get_shape(next(iter(observations.values())))[:1])
    per_step = {name: value for name, value in unknown.items() if 2 * sum(get_shape(value)[:1]) >= row_count > 0}
    if others := {name: value for name, value in per_step.items() if name not in observations}:
        raise ConversionError(
            f"it has no actions under a known name, but also contains {describe_arrays(others)}.\n"
            "Select them with --actions NAME, where NAME is `none` if no actions were recorded."
        )
