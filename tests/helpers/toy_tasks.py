"""Stored runs in tests/data name their environments `toy_tasks:Name-v0`. This module keeps those ids resolvable."""

import toy_envs  # noqa: F401
