"""Completing pins into a plan: `spread` finds where splits want to go, and `settle` decides each op."""
