"""The parts of the scripts' shared blocks that the tools use. No other tool imports `bc.py`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))
from bc import (
    MAX_DEMO_BYTES,
    MIN_RELATIVE_STD,
    FlatEnv,
    Refusal,
    Task,
    check_input,
    compute_code_digest,
    flatten_steps,
    infer_space,
    make_optimizer,
    parse_kwarg,
    read_demo_file,
    serialize_space,
    wrap_errors,
)

__all__ = [
    "MAX_DEMO_BYTES",
    "MIN_RELATIVE_STD",
    "FlatEnv",
    "Refusal",
    "Task",
    "check_input",
    "compute_code_digest",
    "flatten_steps",
    "infer_space",
    "make_optimizer",
    "parse_kwarg",
    "read_demo_file",
    "serialize_space",
    "wrap_errors",
]
