"""Plans on torch.distributed."""

from planner.backends.torch.verification import verify

__all__ = ["verify"]
