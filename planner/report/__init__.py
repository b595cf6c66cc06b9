"""A plan, shown to people."""

from html import escape
from typing import Any

from planner.plan.reading import plan_spec


def render(document: Any) -> str:
    """The plan as one self-contained HTML page."""
    summary = plan_spec(document).summary.model_dump_json(indent=2)
    return f"<!doctype html><html lang=en><title>Plan</title><pre>{escape(summary)}</pre></html>"
