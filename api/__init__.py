"""The HTTP service. It moves bytes between clients and worker processes, and plans nothing itself."""
