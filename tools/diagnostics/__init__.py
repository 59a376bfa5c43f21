"""Checks and figures of demonstrations, for inspect_demos.py, convert.py and play.py."""
