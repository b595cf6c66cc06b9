"""The one cost model, which prices propagation's choices, the search and the summary."""
