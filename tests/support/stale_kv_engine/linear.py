"""Two ways to multiply rows by weights. Each takes the matrices to stack, and returns a function of the rows."""

import functools
import warnings

import torch

_BLOCK = 64
_MIDDLE = 128
# Without VNNI, the kernels add two products in 16 bits, which 8-bit weights would overflow.
_WEIGHT_LIMIT = 63
# Up to here FBGEMM is the faster on AVX2, and beyond it oneDNN.
_FEW_ROWS = 28

_HADAMARD = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6) / _BLOCK**0.5


def half(*weights):
    """Decoding is bound by memory. Half-precision weights halve its cost, and the arithmetic stays in float32."""
    packed = torch.ops.quantized.linear_prepack_fp16(torch.cat(weights).float(), None)
    return lambda rows: torch.ops.quantized.linear_dynamic_fp16(rows, packed)


def int8(*weights):
    """About twice as fast. Each row has a scale of its own, so an answer does not depend on the rest of its batch."""
    weight, scales = _fit(torch.cat(weights).float(), _WEIGHT_LIMIT)
    weight, scales = weight.round_().to(torch.int8), scales.flatten()
    zeros = torch.zeros(len(scales), dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):  # quantized tensors are deprecated, and torch is pinned
        for_few = torch.ops.quantized.linear_prepack(torch._make_per_channel_quantized_tensor(weight, scales, zeros, 0))
    for_many = torch.ops.onednn.qlinear_prepack(weight, None)
    # `_op` skips a search of the arguments, in Python, on every call.
    few = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default._op
    many = torch.ops.onednn.qlinear_pointwise.default

    def multiply(rows):
        rows, row_scales = _fit(rows, _MIDDLE - 1)
        if len(rows) <= _FEW_ROWS:
            return few(rows, 1.0, _MIDDLE, for_few).mul_(row_scales)
        rows = rows.round_().add_(_MIDDLE).to(torch.int32).to(torch.uint8)
        product = many(rows, 1.0, _MIDDLE, for_many, scales, zeros, None, 1.0, 0, torch.float32, "none", [], "")
        return product.mul_(row_scales)

    return multiply


def _fit(rows, limit):
    """The rows within the limit, and their scales.

    A few huge values would leave the others no bits. Rotating spreads them out, and cancels in the product.
    """
    rotated = (rows.reshape(-1, _BLOCK) @ _HADAMARD).view(rows.shape)
    scales = rotated.abs().amax(1, keepdim=True).clamp_min_(1e-20).div_(limit)
    return rotated.div_(scales), scales
