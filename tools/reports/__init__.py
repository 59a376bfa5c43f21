"""Reading, labeling, summarizing and drawing finished runs, for plot.py and overview.py."""
