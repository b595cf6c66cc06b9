"""A plan, shown to people: `explain` and `diff` give documents, and `render` gives a web page."""

from planner.report.comparison import diff
from planner.report.explanation import explain
from planner.report.webpage import render

__all__ = ["diff", "explain", "render"]
