"""Run a script or a tool through its command line."""

import importlib
import os
import sys
from unittest import mock

import pytest
from project_paths import ROOT

# For subprocesses, which must find toy_envs.
SUBPROCESS_ENV = os.environ | {
    "PYTHONPATH": str(ROOT / "tests" / "helpers"),
    "PYTHON": sys.executable,
    "OMP_NUM_THREADS": "1",
}


def to_argv(**flags):
    """Convert `n_envs=4, cuda=False, env_kwargs=["a=1"]` to `--n-envs=4 --no-cuda --env-kwargs a=1`. Omit None."""
    argv = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            argv.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list | tuple):
            argv += [f"--{flag}", *map(str, value)]
        elif value is not None:
            argv.append(f"--{flag}={value}")
    return argv


def call_main(module_name, *argv):
    """Call the module's `main()` in this process, with `argv` as its command line."""
    main = importlib.import_module(module_name).main
    with mock.patch.object(sys, "argv", [module_name, *map(str, argv)]), mock.patch.object(sys, "path", [*sys.path]):
        main()


def assert_rejected(function, *args, **kwargs):
    """Assert that the call raises Refusal, or exits with a message, of at most two lines. Return the message."""
    with pytest.raises((SystemExit, Exception)) as raised:
        function(*args, **kwargs)
    if raised.type.__name__ not in ("SystemExit", "Refusal"):  # Each script defines its own Refusal class.
        raise raised.value
    (message,) = raised.value.args
    assert isinstance(message, str), f"expected an error message, got exit status {message}"
    assert len(message.splitlines()) <= 2, message
    return message
