"""Plans on real frameworks. Each backend imports its framework, so import one only to use it."""
