"""The repository's paths and script names."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CARTPOLE_DEMOS = ROOT / "experts" / "CartPole-v1.pkl"
ALGORITHMS = ["bc", "bco", "gail", "gaifo", "airl", "sqil"]
SCRIPTS = [*ALGORITHMS, "sac_expert", "ppo_expert"]
