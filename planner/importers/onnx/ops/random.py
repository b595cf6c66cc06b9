"""Random ops. Ours draw from the op's name and each element's position, so a `seed` has no effect."""

from typing import Any

from planner.importers.onnx.emitter import Emitter
from planner.importers.onnx.ops.table import HANDLERS, Handler, handles
from planner.importers.onnx.protos import CODES, dtype_of
from planner.importers.onnx.values import Value


@handles("RandomUniform")
def uniform(g: Emitter, *, shape: Any, dtype: int = 1, low: float = 0, high: float = 1, seed: float = 0) -> Value:
    return g("uniform", shape=shape, dtype=dtype_of(dtype), min=low, max=high)


@handles("RandomNormal")
def normal(g: Emitter, *, shape: Any, dtype: int = 1, mean: float = 0, scale: float = 1, seed: float = 0) -> Value:
    return g("gaussian", shape=shape, dtype=dtype_of(dtype), mean=mean, std=scale)


def _like(draw: Handler) -> Handler:
    return lambda g, x, **attrs: draw(g, shape=x.shape, **{"dtype": CODES[x.dtype], **attrs})


HANDLERS.update(
    RandomUniformLike=_like(uniform),
    RandomNormalLike=_like(normal),
    Bernoulli=lambda g, x, *, dtype=0, seed=0: g.cast(g("bernoulli", x), dtype_of(dtype or CODES[x.dtype])),
)
