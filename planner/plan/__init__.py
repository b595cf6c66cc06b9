"""A placed graph: its reshards, time and memory, and its document."""
