"""Convolution, pooling and resampling."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from planner.importers.pt2.aten.indexing import windows
from planner.importers.pt2.aten.layout import padded
from planner.importers.pt2.aten.table import add, lowers
from planner.importers.pt2.writer import Value, Writer, supported

Ints = Sequence[int]
_NEAREST = {"mode": "nearest", "coordinates": "asymmetric", "rounding": "floor"}
_NEAREST_EXACT = {"mode": "nearest", "rounding": "round_prefer_ceil"}
_SMOOTHED = {"antialias": True, "exclude_outside": True, "cubic_coefficient": -0.5}


def _each(values: Ints, rank: int) -> list[int]:
    return list(values) * (rank if len(values) == 1 else 1)


def _batched(w: Writer, x: Value, rank: int) -> Value:
    """torch also takes one image with no batch dim."""
    return w.unsqueeze(x, 0) if x.rank == rank + 1 else x


@lowers("convolution conv1d conv2d conv3d")
def _convolution(
    w: Writer,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints = (1,),
    padding: Ints | str = (0,),
    dilation: Ints = (1,),
    transposed: bool = False,
    output_padding: Ints = (0,),
    groups: int = 1,
) -> Value:
    rank = weight.rank - 2
    attrs: dict[str, Any] = {
        "strides": _each(stride, rank),
        "dilations": _each(dilation, rank),
        "groups": groups,
    }
    attrs |= {"padding_algorithm": padding.upper()} if isinstance(padding, str) else {"paddings": _each(padding, rank)}
    attrs |= {"output_padding": _each(output_padding, rank)} if transposed else {}
    operands = w.cast(_batched(w, x, rank), w.dtype), w.cast(weight, w.dtype)
    y = w(f"conv{rank}d{'_transpose' if transposed else ''}", *operands, **attrs)
    if bias:
        y = w("add", y, w.reshape(w.cast(bias, w.dtype), (*bias.shape, *[1] * rank)))
    return y if x.rank == y.rank else w.reshape(y, w.shape)


def _pooled(w: Writer, x: Value, rank: int, **attrs: Any) -> Value:
    y = w(f"pool{rank}d", _batched(w, x, rank), **attrs)
    return y if x.rank == y.rank else w.reshape(y, w.shape)


def _pool(
    kind: str,
    rank: int,
    w: Writer,
    x: Value,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    supported(divisor_override is None)
    window = {
        "kernel_size": kernel_size,
        "strides": stride or kernel_size,
        "paddings": padding,
        "dilations": dilation,
    }
    attrs = {name: _each(values, rank) for name, values in window.items()}
    return _pooled(w, x, rank, pooling_type=kind, ceil_mode=ceil_mode, exclusive=not count_include_pad, **attrs)


def _adaptive_pool(kind: str, rank: int, w: Writer, x: Value, output_size: Ints) -> Value:
    if kind == "avg" and set(w.shape[-rank:]) == {1}:  # a mean, whose dims may be split
        return w("mean", x, axis=range(x.rank - rank, x.rank), keepdim=True)
    return _pooled(w, x, rank, pooling_type=kind, kernel_size=w.shape[-rank:], adaptive=True)


def _upsample(
    attrs: Mapping[str, Any],
    w: Writer,
    x: Value,
    output_size: Ints | None,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
    **by_dim: float | None,
) -> Value:
    if x.shape == w.shape:
        return x
    names = ["scales"] if x.rank == 3 else ["scales_d", "scales_h", "scales_w"][5 - x.rank :]
    given: Sequence[float | None] = scale_factors or [by_dim.get(name) for name in names]
    supported(all(given) or not any(given))
    placed = {"coordinates": "align_corners"} if align_corners else {"scales": given if all(given) else []}
    return w("interpolate", x, axes=range(2, x.rank), sizes=w.shape[2:], **attrs, **placed)


def _regrouped(w: Writer, x: Value, last: Sequence[Any], order: Ints) -> Value:
    """Cut the channels, height and width into the sizes `last`, and reorder those."""
    lead = x.rank - 3
    parts = w.reshape(x, (*x.shape[:lead], *last))
    return w.reshape(w.permute(parts, [*range(lead), *(lead + dim for dim in order)]), w.shape)


@lowers("im2col")
def _patches(w: Writer, x: Value, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    x = padded(w, x, [padding[1], padding[1], padding[0], padding[0]])
    lead = x.rank - 2
    for i in (1, 0):
        count = (x.shape[lead + i] - int(dilation[i]) * (kernel_size[i] - 1) - 1) // stride[i] + 1
        x = windows(w, x, lead + i, count, kernel_size[i], stride[i], dilation[i])
    return w.reshape(w.move(x, [-3, -1], [-4, -3]), w.shape)


for _rank in (1, 2, 3):
    add(
        {
            f"conv_transpose{_rank}d": partial(_convolution, transposed=True),
            f"max_pool{_rank}d max_pool{_rank}d_with_indices": partial(_pool, "max", _rank),
            f"avg_pool{_rank}d": partial(_pool, "avg", _rank),
            f"adaptive_max_pool{_rank}d": partial(_adaptive_pool, "max", _rank),
            f"adaptive_avg_pool{_rank}d" + f" _adaptive_avg_pool{_rank}d" * (_rank > 1): partial(
                _adaptive_pool, "avg", _rank
            ),
            f"upsample_nearest{_rank}d": partial(_upsample, _NEAREST),
            f"_upsample_nearest_exact{_rank}d": partial(_upsample, _NEAREST_EXACT),
        }
    )
add(
    {
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": partial(_upsample, {"mode": "linear"}),
        "upsample_bicubic2d": partial(_upsample, {"mode": "cubic"}),
        "_upsample_bilinear2d_aa": partial(_upsample, {"mode": "linear", **_SMOOTHED}),
        "_upsample_bicubic2d_aa": partial(_upsample, {"mode": "cubic", **_SMOOTHED}),
        "pixel_shuffle": lambda w, x, upscale_factor: _regrouped(
            w, x, (w.shape[-3], upscale_factor, upscale_factor, *x.shape[-2:]), (0, 3, 1, 4, 2)
        ),
        "pixel_unshuffle": lambda w, x, downscale_factor: _regrouped(
            w, x, (x.shape[-3], w.shape[-2], downscale_factor, w.shape[-1], downscale_factor), (0, 2, 4, 1, 3)
        ),
    }
)
