"""The stages of convert.py, in order: readers, names, fields, layout, boundaries, convention, episodes."""
