"""Random tensors. An element depends on the op's key and its own global index, so any dim may be split."""

import numpy as np

from rules.arrays import Array, Shard
from rules.attributes import Dtype, Extents
from rules.ops.creation import full
from rules.registry import op
from rules.signature import Signature


def _gaussian(*, shard: Shard, mean: float = 0.0, std: float = 1.0) -> Array:
    from scipy.special import ndtri

    return mean + std * ndtri(np.maximum(shard.uniform(), 2.0**-54))


@op("uniform", lambda *, shard, min=-1.0, max=1.0: min + (max - min) * shard.uniform())
@op("gaussian", _gaussian)
def drawn(*, shape: Extents, dtype: Dtype = "float32") -> Signature:
    return full(shape=shape, dtype=dtype)
