"""Training-mode batch norm fused with SiLU, as Triton kernels for channels-last tensors.

These two operators are bound by memory bandwidth. Fused, a training step makes 8 passes over each activation instead
of 13. The kernels view an activation as (rows, channels), and the channel count must be a power of two.
"""

import torch
import triton
import triton.language as tl
from torch import nn

TILE_SIZE = 2048  # elements that a program loads at once
MAX_PARTIAL_COUNT = 512  # programs in a reduction
STATISTICS_CHANNELS = 8  # channels per program of _finalize_statistics


@triton.jit
def _load_tile(pointer, rows, row_count, row_stride, CHANNELS: tl.constexpr):
    offsets = rows[:, None] * row_stride + tl.arange(0, CHANNELS)[None, :]
    return tl.load(pointer + offsets, rows[:, None] < row_count, 0.0).to(tl.float32)


@triton.jit
def _store_tile(pointer, rows, row_count, tile, CHANNELS: tl.constexpr):
    offsets = rows[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    tl.store(pointer + offsets, tile.to(pointer.dtype.element_ty), rows[:, None] < row_count)


@triton.jit
def _load_vector(pointer, CHANNELS: tl.constexpr):
    return tl.load(pointer + tl.arange(0, CHANNELS))[None, :]


@triton.jit
def _store_partial_sums(partials, first, second, CHANNELS: tl.constexpr):
    pointers = partials + tl.program_id(0) * 2 * CHANNELS + tl.arange(0, CHANNELS)
    tl.store(pointers, tl.sum(first, 0))
    tl.store(pointers + CHANNELS, tl.sum(second, 0))


@triton.jit
def _normalize_tile(x, statistics, weight, bias, rows, row_count, CHANNELS: tl.constexpr):
    """Return the standardized input and the input of SiLU. `statistics` is the mean, then the reciprocal std."""
    centered = _load_tile(x, rows, row_count, CHANNELS, CHANNELS) - _load_vector(statistics, CHANNELS)
    normalized = centered * _load_vector(statistics + CHANNELS, CHANNELS)
    return normalized, normalized * _load_vector(weight, CHANNELS) + _load_vector(bias, CHANNELS)


@triton.jit
def _differentiate_silu(z):
    sigmoid = tl.sigmoid(z)
    return sigmoid * (1 + z * (1 - sigmoid))


@triton.jit
def _sum_moments(x, partials, row_count, CHANNELS: tl.constexpr, ROWS: tl.constexpr):
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    square_total = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        tile = _load_tile(x, start + tl.arange(0, ROWS), row_count, CHANNELS, CHANNELS)
        total += tile
        square_total += tile * tile
    _store_partial_sums(partials, total, square_total, CHANNELS)


@triton.jit
def _finalize_statistics(
    partials, statistics, running_mean, running_var, partial_count, row_count, channel_count, momentum, eps,
    PARTIALS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    indices = tl.arange(0, PARTIALS)[:, None]
    pointers = partials + indices * 2 * channel_count + channels[None, :]
    mean = tl.sum(tl.load(pointers, indices < partial_count, 0.0), 0) / row_count
    mean_square = tl.sum(tl.load(pointers + channel_count, indices < partial_count, 0.0), 0) / row_count
    variance = tl.maximum(mean_square - mean * mean, 0.0)
    tl.store(statistics + channels, mean)
    tl.store(statistics + channel_count + channels, 1 / tl.sqrt(variance + eps))
    unbiased_variance = variance * row_count / (row_count - 1)
    old_mean = tl.load(running_mean + channels)
    old_variance = tl.load(running_var + channels)
    tl.debug_barrier()  # several warps may load the same element, and all must do so before one stores it
    tl.store(running_mean + channels, old_mean + momentum * (mean - old_mean))
    tl.store(running_var + channels, old_variance + momentum * (unbiased_variance - old_variance))


@triton.jit
def _compute_output(x, statistics, weight, bias, output, row_count, CHANNELS: tl.constexpr, ROWS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    _, z = _normalize_tile(x, statistics, weight, bias, rows, row_count, CHANNELS)
    _store_tile(output, rows, row_count, z * tl.sigmoid(z), CHANNELS)


@triton.jit
def _sum_parameter_gradients(
    x, statistics, weight, bias, gradient, partials, gradient_stride, row_count,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    weight_total = tl.zeros((ROWS, CHANNELS), tl.float32)
    bias_total = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        normalized, z = _normalize_tile(x, statistics, weight, bias, rows, row_count, CHANNELS)
        z_gradient = _load_tile(gradient, rows, row_count, gradient_stride, CHANNELS) * _differentiate_silu(z)
        weight_total += z_gradient * normalized
        bias_total += z_gradient
    _store_partial_sums(partials, weight_total, bias_total, CHANNELS)


@triton.jit
def _compute_input_gradient(
    x, statistics, weight, bias, gradient, parameter_gradients, output, gradient_stride, row_count,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    normalized, z = _normalize_tile(x, statistics, weight, bias, rows, row_count, CHANNELS)
    z_gradient = _load_tile(gradient, rows, row_count, gradient_stride, CHANNELS) * _differentiate_silu(z)
    mean_weight_gradient = _load_vector(parameter_gradients, CHANNELS) / row_count
    mean_bias_gradient = _load_vector(parameter_gradients + CHANNELS, CHANNELS) / row_count
    scale = _load_vector(weight, CHANNELS) * _load_vector(statistics + CHANNELS, CHANNELS)
    result = scale * (z_gradient - mean_bias_gradient - normalized * mean_weight_gradient)
    _store_tile(output, rows, row_count, result, CHANNELS)


def _plan_launch(x):
    """Return the row count, the tile count, the buffer of a reduction's partial sums, and the kernels' constants."""
    channel_count = x.shape[1]
    row_count, rows_per_tile = x.numel() // channel_count, TILE_SIZE // channel_count
    tile_count = triton.cdiv(row_count, rows_per_tile)
    partials = x.new_empty((min(tile_count, MAX_PARTIAL_COUNT), 2, channel_count), dtype=torch.float32)
    return row_count, tile_count, partials, {"CHANNELS": channel_count, "ROWS": rows_per_tile, "num_warps": 8}


class _BatchNormSiLU(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias, running_mean, running_var, momentum, eps):
        x, channel_count = x.contiguous(memory_format=torch.channels_last), x.shape[1]
        row_count, tile_count, partials, constants = _plan_launch(x)
        statistics, output = torch.empty_like(partials[0]), torch.empty_like(x)
        _sum_moments[(len(partials),)](x, partials, row_count, **constants)
        _finalize_statistics[(channel_count // STATISTICS_CHANNELS,)](
            *(partials, statistics, running_mean, running_var, len(partials), row_count, channel_count, momentum, eps),
            PARTIALS=MAX_PARTIAL_COUNT,
            CHANNELS=STATISTICS_CHANNELS,
        )
        _compute_output[(tile_count,)](x, statistics, weight, bias, output, row_count, **constants)
        context.save_for_backward(x, statistics, weight, bias)
        return output

    @staticmethod
    def backward(context, gradient):
        saved = context.saved_tensors
        _, _, height, width = gradient.shape
        stride = gradient.stride(3)  # exceeds the channel count if the output was concatenated
        if gradient.stride() != (height * width * stride, 1, width * stride, stride):
            gradient, stride = gradient.contiguous(memory_format=torch.channels_last), gradient.shape[1]
        row_count, tile_count, partials, constants = _plan_launch(saved[0])
        _sum_parameter_gradients[(len(partials),)](*saved, gradient, partials, stride, row_count, **constants)
        totals, output = partials.sum(0), torch.empty_like(saved[0])
        _compute_input_gradient[(tile_count,)](*saved, gradient, totals, output, stride, row_count, **constants)
        return output, totals[0], totals[1], None, None, None, None


class FusedBatchNormSiLU(nn.BatchNorm2d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return _BatchNormSiLU.apply(x, self.weight, self.bias, *statistics, self.momentum, self.eps)
