"""SPMD rules for one op at a time. Internal: programs import `planner`."""
