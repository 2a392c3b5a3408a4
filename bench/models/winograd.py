"""A 3x3 convolution by the minimal filtering algorithm F(4x4, 3x3) (Lavin and Gray, 2016, arXiv 1509.09308).

Each 4x4 output tile takes 36 multiplications per pair of channels, not 144. A direct convolution already runs near
a CPU's peak rate, so only fewer operations make it faster. The relative rounding error is about 2e-6.
"""

from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

TILE_SIZE = 4
POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)
"""The finite interpolation points. Infinity is the last."""
POINT_COUNT = len(POINTS) + 1
MIN_TILE_COUNT = 16
"""With fewer tiles, reading the four times larger weights takes longer than the direct convolution."""
CHUNK_SIZE = 2**17
"""The number of tiles times channels that are processed at once, so that intermediate values stay in the cache."""


def _build_vandermonde(coefficient_count: int) -> Tensor:
    """Return the matrix that evaluates a square array of coefficients at each pair of points."""
    finite_rows = torch.linalg.vander(torch.tensor(POINTS, dtype=torch.float64), N=coefficient_count)
    matrix = torch.cat([finite_rows, torch.eye(coefficient_count, dtype=torch.float64)[-1:]])
    return torch.kron(matrix, matrix)


class _Operands(NamedTuple):
    """The three linear stages: from a 6x6 input tile to 36 values, across channels, and to a 4x4 output tile."""

    input_transform: Tensor
    weight: Tensor
    output_transform: Tensor

    def transpose(self) -> "_Operands":
        """Return the stages of the input gradient. Rotating the tiles by 180 degrees rotates the kernel."""
        return _Operands(self.input_transform.flip(1), self.weight.mT, self.output_transform.flip(0))


def _convolve(inputs: Tensor, operands: _Operands) -> Tensor:
    """Return the convolution of `inputs`, indexed by image, tile row, row, tile column, column and channel."""
    _, channel_count, height, width = inputs.shape
    padded = pad(inputs, (1, 1 + -width % TILE_SIZE, 1, 1 + -height % TILE_SIZE))
    tiles = padded.unfold(2, POINT_COUNT, TILE_SIZE).unfold(3, POINT_COUNT, TILE_SIZE).permute(4, 5, 0, 2, 3, 1)
    values = operands.input_transform @ tiles.reshape(POINT_COUNT**2, -1)
    products = values.view(POINT_COUNT**2, -1, channel_count) @ operands.weight
    outputs = (operands.output_transform @ products.flatten(1)).view(TILE_SIZE, TILE_SIZE, *tiles.shape[2:5], -1)
    return outputs.permute(2, 3, 0, 4, 1, 5)


def _count_tiles(inputs: Tensor) -> int:
    return -(-inputs.shape[2] // TILE_SIZE) * -(-inputs.shape[3] // TILE_SIZE)


class _WinogradFunction(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(inputs: Tensor, operands: _Operands) -> Tensor:
        _, channel_count, height, width = inputs.shape
        chunks = inputs.split(max(1, CHUNK_SIZE // (channel_count * _count_tiles(inputs))))
        outputs = torch.cat([_convolve(chunk, operands) for chunk in chunks]).flatten(3, 4).flatten(1, 2)
        # A copy, because autograd forbids an in-place activation on a view that a custom function returns.
        return outputs[:, :height, :width].permute(0, 3, 1, 2).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, _Operands], output: Tensor) -> None:
        ctx.operands = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _WinogradFunction.apply(gradient, ctx.operands.transpose()), None  # type: ignore[no-untyped-call, unused-ignore]


class WinogradConv(nn.Module):
    """Replaces a float32 3x3 convolution on the CPU that has stride 1 and zero padding 1."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        weight = torch.einsum("pk,ock->pco", _build_vandermonde(3).float(), conv.weight.detach().flatten(2))
        operands = _build_vandermonde(POINT_COUNT).inverse().T, weight, _build_vandermonde(TILE_SIZE).T
        self.operands = _Operands(*(operand.float().contiguous() for operand in operands))

    @override
    def forward(self, inputs: Tensor) -> Any:
        if len(inputs) * _count_tiles(inputs) < MIN_TILE_COUNT:
            return self.conv(inputs)
        outputs = _WinogradFunction.apply(inputs, self.operands)  # type: ignore[no-untyped-call, unused-ignore]
        return outputs if self.conv.bias is None else outputs + self.conv.bias[:, None, None]
