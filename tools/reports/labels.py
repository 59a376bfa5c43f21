"""Group runs into series, and label each with whatever distinguishes it from the others."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from .runs import Configuration, Family, Protocol, Run

ALGORITHM_NAMES = {"bc": "BC", "bco": "BCO", "gail": "GAIL", "gaifo": "GAIfO", "airl": "AIRL", "sqil": "SQIL"}
SOURCE_NAMES = ALGORITHM_NAMES | {"sac_expert": "the SAC expert", "ppo_expert": "the PPO expert"}
# These flags change the problem, so they are also compared between algorithms. The values are their defaults.
PROBLEM_FLAGS = {"subsample": "1", "max_action": "None"}

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


class Method(NamedTuple):
    """An algorithm or a variant of one, with the same label and style in every environment. Sorts in display order."""

    algorithm_index: int
    variant_index: int  # 0 for an unmodified algorithm
    label: str
    algo: str


@dataclass
class Series:
    """The runs of one configuration."""

    method: Method
    runs_by_count: dict[int, list[Run]]  # by trajectory count, each sorted by seed


Study = dict[str, Series]  # One env_id's series, by label.
Benchmark = dict[Method, list[Run]]  # The runs on one environment, demonstration file and trajectory count.


def group_by(items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def get_environment_key(configuration: Configuration) -> tuple[str, str]:
    return configuration.env_id, configuration.env_kwargs


def append_notes(name: str, notes: list[str]) -> str:
    return f"{name} ({', '.join(notes)})" if notes else name


def get_family_name(family: Family, families: set[Family]) -> str:
    name = ALGORITHM_NAMES.get(family.algo, family.algo)
    if family.exp_name != family.algo:
        is_shared = any(other.exp_name == family.exp_name and other.algo != family.algo for other in families)
        is_ambiguous = is_shared or family.exp_name.lower() in ALGORITHM_NAMES
        name = f"{name}: {family.exp_name}" if is_ambiguous else family.exp_name
    if family.has_bc_pretraining:
        name += " + BC"
    if family.started_from:
        name += f" after {SOURCE_NAMES.get(family.started_from, family.started_from)}"
    if family.has_expert_resets:
        name += " + expert resets"
    return name


def find_differing_flags(configurations: Iterable[Configuration]) -> tuple[dict[Family, set[str]], set[Family]]:
    """Return the flags that vary within each family, and the families whose code varies.

    Only runs on the same environment are compared, because defaults depend on the environment's spaces.
    """
    flags: dict[Family, set[str]] = defaultdict(set)
    edited_families = set()
    for peers in group_by(configurations, get_environment_key).values():
        values = {peer: dict(peer.hyperparameters) for peer in peers}
        for flag, default in PROBLEM_FLAGS.items():
            if len({values[peer].get(flag, default) for peer in peers}) > 1:
                for peer in peers:
                    flags[peer.family] |= {flag} if values[peer].get(flag, default) != default else set()
        for family, siblings in group_by(peers, lambda peer: peer.family).items():
            settings = {setting for sibling in siblings for setting in sibling.hyperparameters}
            value_counts = Counter(flag for flag, _ in settings)
            flags[family] |= {flag for flag, count in value_counts.items() if count > 1}
            if len({sibling.code for sibling in siblings}) > 1:
                edited_families.add(family)
    return flags, edited_families


def find_reference_protocol(runs: list[Run]) -> Protocol:
    """Return the most common protocol, preferring the current version's. Labels state every deviation from it."""
    counts = Counter(run.configuration.protocol for run in runs)
    return max(counts, key=lambda protocol: (protocol.is_current, counts[protocol], protocol.episode_count))


def get_protocol_notes(protocol: Protocol, reference: Protocol) -> list[str]:
    notes = [] if protocol.episode_count == reference.episode_count else [f"eval_episodes={protocol.episode_count}"]
    return notes if protocol.is_current == reference.is_current else [*notes, "old evaluation protocol"]


def describe_configurations(runs: list[Run]) -> dict[Configuration, tuple[str, list[str]]]:
    """Return each configuration's name and notes, which together identify it among those on the same data."""
    examples = {run.configuration: run for run in runs}
    families = {configuration.family for configuration in examples}
    differing_flags, edited_families = find_differing_flags(examples)
    runs_by_environment = group_by(runs, lambda run: get_environment_key(run.configuration))
    protocols = {key: find_reference_protocol(group) for key, group in runs_by_environment.items()}
    descriptions = {}
    label_counts: Counter[tuple] = Counter()
    for configuration, run in sorted(examples.items()):
        family, environment = configuration.family, get_environment_key(configuration)
        name = get_family_name(family, families)
        notes = [f"{flag}={value}" for flag, value in run.result["args"].items() if flag in differing_flags[family]]
        notes += get_protocol_notes(configuration.protocol, protocols[environment])
        if family in edited_families:
            notes.append(f"code {configuration.code[:6] or 'not recorded'}")
        key = environment, configuration.demos_digest, append_notes(name, notes)
        label_counts[key] += 1
        if label_counts[key] > 1:  # An exp_name can equal another series' label.
            notes.append(f"series {label_counts[key]}")
        descriptions[configuration] = name, notes
    return descriptions


def create_methods(descriptions: dict[Configuration, tuple[str, list[str]]]) -> dict[Configuration, Method]:
    """Variants with the same suffix, such as " + expert resets", get the same variant_index in every algorithm."""
    algos = list(dict.fromkeys([*ALGORITHM_NAMES, *sorted(key.family.algo for key in descriptions)]))
    labels = {key: append_notes(*description) for key, description in descriptions.items()}
    suffixes = {
        key: label.removeprefix(ALGORITHM_NAMES.get(key.family.algo, key.family.algo)) for key, label in labels.items()
    }
    variants = sorted({"", *suffixes.values()})
    return {
        key: Method(algos.index(key.family.algo), variants.index(suffixes[key]), label, key.family.algo)
        for key, label in labels.items()
    }


def get_demos_name(run: Run) -> str:
    return f"{Path(run.result['args'].get('demos') or 'bundled').name} {run.configuration.demos_digest[:6]}"


def group_into_studies(runs: list[Run]) -> dict[str, Study]:
    """Return each env_id's series in display order. Their labels also state env_kwargs and the demonstrations."""
    descriptions = describe_configurations(runs)
    methods = create_methods(descriptions)
    runs = sorted(runs, key=lambda run: (methods[run.configuration], run.get_duplicate_key()))
    studies: dict[str, Study] = {}
    for env_id, env_runs in sorted(group_by(runs, lambda run: run.configuration.env_id).items()):
        has_several_files = len({run.configuration.demos_digest for run in env_runs}) > 1
        studies[env_id] = {}
        for configuration, members in group_by(env_runs, lambda run: run.configuration).items():
            name, notes = descriptions[configuration]
            if configuration.env_kwargs:
                notes = [*notes, f"environment {configuration.env_kwargs}"]
            if has_several_files:
                notes = [*notes, get_demos_name(members[0])]
            runs_by_count = group_by(members, lambda run: run.result["n_traj"])
            studies[env_id][append_notes(name, notes)] = Series(methods[configuration], runs_by_count)
    return studies


def name_demonstration_files(runs: list[Run]) -> dict[str, str]:
    """Name one environment's files, by digest: after the expert's return if that is unique, else after the file."""
    examples = {run.configuration.demos_digest: run for run in runs}
    returns = {digest: run.result["expert_return"] for digest, run in examples.items()}
    names = {digest: f"expert return {value:,.0f}" for digest, value in returns.items() if value is not None}
    if len(set(names.values())) == len(examples):
        return names
    return {digest: get_demos_name(run) for digest, run in examples.items()}


def group_into_benchmarks(runs: list[Run]) -> dict[str, Benchmark]:
    """Return the benchmarks by name, each with its methods in display order."""
    methods = create_methods(describe_configurations(runs))
    runs = sorted(runs, key=lambda run: (methods[run.configuration], run.result["seed"]))
    benchmarks = {}
    for environment, env_runs in sorted(group_by(runs, lambda run: get_environment_key(run.configuration)).items()):
        file_names = name_demonstration_files(env_runs)
        groups = group_by(env_runs, lambda run: (run.configuration.demos_digest, run.result["n_traj"]))
        for digest, keys in itertools.groupby(sorted(groups), lambda key: key[0]):
            counts = [count for _, count in keys]
            for count in counts:
                parts = [part for part in environment if part]
                if len(file_names) > 1:
                    parts.append(file_names[digest])
                if len(counts) > 1:
                    parts.append(f"{count} episode{'s' * (count != 1)}")
                benchmarks[", ".join(parts)] = group_by(groups[digest, count], lambda run: methods[run.configuration])
    return benchmarks


def list_methods(benchmarks: Iterable[Benchmark]) -> list[Method]:
    return sorted({method for benchmark in benchmarks for method in benchmark})
