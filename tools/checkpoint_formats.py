"""Convert a checkpoint of format 1 or 2 to format 3. Format 1 is converted to format 2 first.

Formats 1 and 2 hold one flat state dict, "parts". Format 3 holds the state dict of each entry of a script's `state`.
"""

import math

import torch
import torch.nn.functional as F
from shared_blocks import make_optimizer
from torch import Tensor

State = dict[str, Tensor]

# The prefix in format 2 of each entry of `state`, in order. Entries that a run does not have are skipped.
ADVERSARIAL = ["policy", "trpo.value", "trpo.optimiser", "discriminator", "optimiser"]
COMPONENTS = {
    "bc": ["policy", "optimiser"],
    "bco": ["policy", "policy_optimiser", "model", "model_optimiser", "replay"],
    "gail": ADVERSARIAL,
    "gaifo": ADVERSARIAL,
    "airl": [*ADVERSARIAL, "history"],
    "sqil": ["learner", "learner.optimiser", "learner.q_optimiser", "learner.policy_optimiser", "replay"],
    "sac_expert": ["sac", "sac.q_optimiser", "sac.policy_optimiser", "replay"],
    "ppo_expert": ["policy", "value", "reward_moments", "optimiser"],
}
CRITIC_NAMES = {"q": "critic", "target_q": "target_critic", "value": "critic", "target_value": "target_critic"}
DISCRIMINATOR_NAMES = {"normalise": "obs_normalizer", "normalise_step": "delta_normalizer"}
RENAMED_ATTRIBUTES = {
    ("bco", "model"): {"normalise": "normalizer"},
    ("gail", "discriminator"): DISCRIMINATOR_NAMES,
    ("gaifo", "discriminator"): DISCRIMINATOR_NAMES,
    ("airl", "history"): {"ended": "done"},
    ("sqil", "learner"): CRITIC_NAMES,
    ("sac_expert", "sac"): CRITIC_NAMES,
}


# --- Format 1 to format 2 ---
def upgrade_normalizers(state: State, is_running: bool) -> None:
    """Only the experts' normalizers are still updated, and they store a variance instead of sums."""
    for prefix in [name.removesuffix("sums") for name in state if name.endswith(".sums")]:
        count, total, total_square = state.pop(f"{prefix}sums")
        del state[f"{prefix}clip"]
        if is_running:
            state[f"{prefix}count"] = count[0].long()
            state[f"{prefix}variance"] = (total_square / count - (total / count) ** 2).clamp(min=0)


def add_termination_input(state: State) -> None:
    """The discriminator gains an input with zero weights. So do Adam's two moments for that layer."""
    for name in ("discriminator.net.0.weight", "optimiser.0", "optimiser.6"):
        state[name] = F.pad(state[name], (0, 1))


def split_soft_q(state: State, temperature: float) -> None:
    """Q becomes the same policy, and a V with Q's hidden layers. V's output layer and Adam's moments start at zero."""
    q_state = select_component(state, "policy")
    for name in [name for name in state if name.startswith("learner.")]:
        del state[name]
    policy_params, value_params = [], []
    for name, tensor in q_state.items():
        is_output_layer = name.startswith("net.4.")
        state[f"learner.policy.{name}"] = tensor / temperature if is_output_layer else tensor
        value_tensor = torch.zeros_like(tensor[:1]) if is_output_layer else tensor
        value_name = name.replace("normalise.", "0.").replace("net.", "1.")
        state[f"learner.value.{value_name}"] = state[f"learner.target_value.{value_name}"] = value_tensor
        if name.startswith("net."):
            policy_params.append(tensor)
            value_params.append(value_tensor)
    params = policy_params + value_params
    adam_state = [*map(torch.zeros_like, 2 * params), *(torch.zeros(()) for _ in params)]
    state |= {f"learner.optimiser.{index}": tensor for index, tensor in enumerate(adam_state)}


def upgrade_format_1(old_state: State, flags: dict) -> State:
    state = {name: tensor for name, tensor in old_state.items() if not name.endswith("optimiser.lr")}
    upgrade_normalizers(state, is_running=flags["algo"].endswith("_expert"))
    if "replay.rows" in state:
        state["replay._extra_state"] = state.pop("replay.rows")[: int(state["replay.n_added"])]
        state["replay.origin"] = torch.zeros_like(state["policy.normalise.mean"])
    if flags["algo"] in ("gail", "gaifo"):
        add_termination_input(state)
    if "learner.target_q.net.0.weight" in state:
        split_soft_q(state, flags["temperature"])
    return state


# --- Format 2 to format 3 ---
def count_steps(iteration_count: int, state: State, flags: dict) -> int:
    """Format 2 counts iterations, and stores --n-steps 0 unresolved."""
    algo = flags["algo"]
    if algo == "bc":
        return iteration_count * flags["batch_size"]
    n_envs = flags["n_envs"]
    if algo == "bco":
        first, later = (math.ceil(fraction * flags["pre_steps"] / n_envs) for fraction in (1, flags["alpha"]))
        return n_envs * (first + (iteration_count - 1) * later) if iteration_count else 0
    default_steps = {
        "sqil": 512 if "learner.log_alpha" in state else 128,
        "sac_expert": 128,
        "ppo_expert": 2048 if "policy.log_std" in state else 512,
    }
    return iteration_count * n_envs * (flags["n_steps"] or math.ceil(default_steps.get(algo, 2048) / n_envs))


def select_component(state: State, prefix: str) -> State:
    return {name.removeprefix(f"{prefix}."): tensor for name, tensor in state.items() if name.startswith(f"{prefix}.")}


def convert_optimizer(adam_state: State, prefix: str, flags: dict) -> dict:
    """Format 2 numbers all first moments, then all second moments, then all step counts."""
    param_count = len(adam_state) // 3
    frozen_count = 2 if prefix.endswith("q_optimiser") else 0  # The critics' LayerNorm has no moments.
    lr_flag = "model_lr" if prefix == "model_optimiser" else "discriminator_lr" if prefix == "optimiser" else "lr"
    has_weight_decay = prefix in ("optimiser", "policy_optimiser", "learner.optimiser")
    weight_decay = flags.get("weight_decay", 0.0) if has_weight_decay else 0.0
    params = [torch.zeros(()) for _ in range(param_count + frozen_count)]
    state_dict = make_optimizer(params, flags.get(lr_flag, flags["lr"]), weight_decay).state_dict()
    for index in range(param_count):
        tensors = [adam_state[str(index + offset * param_count)] for offset in range(3)]
        state_dict["state"][index] = dict(zip(["exp_avg", "exp_avg_sq", "step"], tensors, strict=True))
    return state_dict


def convert_replay_buffer(state: State) -> State:
    """Order the rows from oldest to newest, so that they are also valid in a buffer of a larger capacity."""
    rows = state["_extra_state"]
    return state | {"_extra_state": rows.roll(-int(state["n_added"]), 0), "n_added": torch.tensor(len(rows))}


def convert_module(state: State, new_names: dict[str, str]) -> State:
    converted = {}
    for name, tensor in state.items():
        attribute, dot, suffix = name.partition(".")
        if not attribute.endswith("optimiser"):
            converted[new_names.get(attribute, attribute) + dot + suffix] = tensor
    return converted


def convert_state(state: State, flags: dict) -> list[dict]:
    state_dicts = []
    for prefix in COMPONENTS[flags["algo"]]:
        component = select_component(state, prefix)
        if not component:
            continue
        if prefix.endswith("optimiser"):
            state_dicts.append(convert_optimizer(component, prefix, flags))
        elif prefix == "replay":
            state_dicts.append(convert_replay_buffer(component))
        else:
            state_dicts.append(convert_module(component, RENAMED_ATTRIBUTES.get((flags["algo"], prefix), {})))
    return state_dicts


def convert_checkpoint(checkpoint: dict, flags: dict) -> dict:
    """`flags` is the run's args.json."""
    if checkpoint["format_version"] == 1:
        state = upgrade_format_1(checkpoint["parts"], flags)
        step, _, _, seconds = checkpoint["progress"]
    else:
        state = checkpoint["parts"]
        iteration_count, seconds = checkpoint["progress"]
        step = count_steps(iteration_count, state, flags)
    return {"format_version": 3, "step": step, "seconds": seconds, "state": convert_state(state, flags)}
