"""Edited copies of the scripts, for the user cases that are themselves edits."""

import importlib
import sys
import uuid
from unittest import mock

from project_paths import ROOT


def write_edited_script(script, path, *replacements):
    """Copy the script to `path`, applying each (old, new) replacement."""
    source = (ROOT / f"{script}.py").read_text(encoding="utf-8")
    for old, new in replacements:
        assert old in source, f"{script}.py does not contain {old!r}"
        source = source.replace(old, new)
    path.write_text(source, encoding="utf-8")
    return path


def import_edited_script(script, directory, *replacements):
    """Import an edited copy under a unique name. Pass the module's `__name__` to `run_script` or `call_main`."""
    path = write_edited_script(script, directory / f"edited_{uuid.uuid4().hex}.py", *replacements)
    importlib.invalidate_caches()
    with mock.patch.object(sys, "path", [str(directory), *sys.path]):
        return importlib.import_module(path.stem)
