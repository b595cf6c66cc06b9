"""`planner auto`: the fastest plan that fits, with a lower bound. docs/search.md explains the method."""
