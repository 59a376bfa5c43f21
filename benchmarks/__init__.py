"""Timing of the scripts, the tools and their peers, and recording of the published experts."""
