"""Documents, and the graph that is built from them."""
