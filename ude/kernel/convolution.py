"""A convolution of cells, as the product of its windows with its filters."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ude.kernel.arrays import Arrays, Cells
from ude.kernel.graph import Unsupported

_MOST_PRODUCTS = 100_000  # far more than a kernel takes, but quick to refuse


def convolve(
    a: Arrays,
    x: Cells,
    filters: Cells,
    *,
    window_strides: tuple,
    padding: tuple,
    lhs_dilation: tuple,
    rhs_dilation: tuple,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Cells:
    x_axes, filter_axes, result_axes = dimension_numbers
    x, filters = x.transpose(x_axes), filters.transpose(filter_axes)
    rank, zero = x.ndim - 2, a.constant(np.zeros(()))
    for axis, ((low, high), gap) in enumerate(zip(padding, lhs_dilation, strict=True), 2):
        sources = np.arange(-low, (x.shape[axis] - 1) * gap + 1 + high)
        real = (sources % gap == 0) & (sources >= 0) & (sources // gap < x.shape[axis])
        taken = np.moveaxis(x, axis, -1)[..., np.where(real, sources // gap, 0)]
        x = np.moveaxis(np.where(real, taken, zero), -1, axis)

    spans = [(n - 1) * gap + 1 for n, gap in zip(filters.shape[2:], rhs_dilation, strict=True)]
    windows = sliding_window_view(x, spans, tuple(range(2, 2 + rank)))  # pyright: ignore
    windows = windows[:, :, *(slice(None, None, n) for n in (*window_strides, *rhs_dilation))]
    groups = feature_group_count * batch_group_count
    if windows.size * len(filters) > _MOST_PRODUCTS * groups:
        raise Unsupported("a convolution is too large to unroll")

    results = []
    parts = np.split(windows, groups, axis=int(batch_group_count == 1))
    for part, own in zip(parts, np.split(filters, groups), strict=True):
        rows = np.moveaxis(part, 1, 1 + rank)  # batch, position, channel, place in the window
        product = a.matmul(own.reshape(len(own), -1), rows.reshape(-1, own[0].size).T)
        results.append(np.reshape(product, (len(own), *rows.shape[: 1 + rank])).swapaxes(0, 1))
    return np.concatenate(results, axis=1).transpose(np.argsort(result_axes))
