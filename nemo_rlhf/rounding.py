"""Unbiased, reproducible rounding of weights to bf16.

Round-to-nearest discards every change to a bf16 weight that is below half a bf16 step. Here each element gets a fixed
pseudorandom offset within its rounding interval, so a change of a fraction of a step flips that fraction of the
elements. The offset is a hash of a seed, the tensor's Hugging Face name and the element's row and column, and so is
the same on every device and in every parallel layout.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rlhf.seeds import derive_seed

STEP_ULPS = 1 << 16  # fp32 values per bf16 step
MAX_OFFSET_ULPS = STEP_ULPS // 2 - 1  # half a step is a tie, which could round to the adjacent value
CPU_CHUNK_ELEMENTS = 1 << 17  # temporaries stay in the cache
GPU_CHUNK_ELEMENTS = 1 << 23  # temporaries stay below 256 MiB
GRID_SAMPLE_SIZE = 1 << 16


@dataclass(frozen=True)
class RoundingKeys:
    """The hash inputs of a tensor or shard: one int32 key per row, and the index of its first column.

    A vector counts as a single column. To describe a shard, index or concatenate `rows` like the tensor's rows.
    """

    rows: Tensor
    first_column: int = 0


def derive_rounding_keys(seed: int, name: str, row_count: int) -> RoundingKeys:
    """Return the keys of the whole tensor whose Hugging Face name is `name`."""
    high_word, low_word = divmod(derive_seed(seed, "rounding", name), 1 << 32)
    row_indices = torch.arange(row_count, dtype=torch.int32)
    return RoundingKeys(_hash_int32(_hash_int32(row_indices ^ high_word) ^ (low_word >> 1)))


@torch.no_grad()
def round_stochastically(values: Tensor, keys: RoundingKeys) -> Tensor:
    """Round each value to one of its two bf16 neighbours, with an expectation equal to the value."""
    matrix = values.reshape(len(values), -1)
    rounded = torch.empty_like(matrix, dtype=torch.bfloat16)
    for rows, offsets in _iter_offsets(keys, matrix.shape[1], values.device):
        rounded[rows] = _apply_offsets(matrix[rows].float(), offsets)
    return rounded.view(values.shape)


@torch.no_grad()
def offset_master_weights(masters: Tensor, keys: RoundingKeys, column_count: int, start: int = 0) -> None:
    """Move each fp32 copy of a bf16 weight within that weight's rounding interval, in place.

    `masters` holds consecutive elements of the flattened weight from index `start`, which need not begin a row.
    """
    first_row, skipped_count = divmod(start, column_count)
    row_count = math.ceil((skipped_count + masters.numel()) / column_count)
    local_keys = RoundingKeys(keys.rows[first_row : first_row + row_count], keys.first_column)
    remaining = masters.view(-1)
    for _, offsets in _iter_offsets(local_keys, column_count, masters.device):
        local_offsets = offsets.flatten()[skipped_count : skipped_count + len(remaining)]
        chunk = remaining[: len(local_offsets)]
        chunk.copy_(_apply_offsets(chunk, local_offsets))
        remaining = remaining[len(chunk) :]
        skipped_count = 0


@torch.no_grad()
def merge_low_rank(weight: Tensor, b: Tensor, a: Tensor, keys: RoundingKeys) -> Tensor:
    """Return `weight + b @ a` in the dtype of `weight`. A bf16 result is rounded stochastically."""
    if weight.dtype != torch.bfloat16:
        return torch.addmm(weight.float(), b.float(), a.float()).to(weight.dtype)
    # In fp32 the last bits would depend on the GEMM's summation order, and so on the device and the shard's shape.
    a = a.double()
    b = b.double()
    merged = torch.empty_like(weight)
    for rows, offsets in _iter_offsets(keys, weight.shape[1], weight.device):
        exact = weight[rows].double().addmm_(b[rows], a)
        merged[rows] = _apply_offsets(exact.float(), offsets)
    return merged


def cast_weight(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a whole stored tensor to `dtype` without discarding a small update that it holds.

    A bf16 model that was briefly trained in fp32 is still close to its initial values, which round-to-nearest would
    restore. Such a tensor is rounded stochastically. Any other is rounded to nearest, which has half the variance.
    """
    nearest = weight.to(dtype)
    if dtype != torch.bfloat16 or weight.dtype == dtype or not _is_near_bf16_grid(weight):
        return nearest
    if torch.equal(nearest.to(weight.dtype), weight):
        return nearest
    return round_stochastically(weight, derive_rounding_keys(0, f"cast/{name}", len(weight)))


def _is_near_bf16_grid(weight: Tensor) -> bool:
    """Test whether the values cluster at bf16 values, instead of being uniform between them."""
    stride = (weight.numel() // GRID_SAMPLE_SIZE) | 1
    sample = weight.flatten()[::stride].float()
    phases = (sample.view(torch.int32) & (STEP_ULPS - 1)) * (2 * math.pi / STEP_ULPS)
    # For uniform phases the mean cosine is 0 with variance 1 / 2n, so this threshold is 5.7 standard deviations.
    return phases.cos().mean().item() > 4 / math.sqrt(len(sample))


def _iter_offsets(keys: RoundingKeys, column_count: int, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Yield chunks of rows with their offsets, which are uniform integers within ±`MAX_OFFSET_ULPS`."""
    row_keys = keys.rows.to(device)
    column_indices = torch.arange(column_count, dtype=torch.int32, device=device) + keys.first_column
    column_keys = _hash_int32(column_indices)
    chunk_elements = CPU_CHUNK_ELEMENTS if device.type == "cpu" else GPU_CHUNK_ELEMENTS
    chunk_rows = max(1, chunk_elements // column_count)
    for first_row in range(0, len(row_keys), chunk_rows):
        rows = slice(first_row, first_row + chunk_rows)
        hashes = _hash_int32(row_keys[rows, None] ^ column_keys)
        yield rows, hashes.bitwise_right_shift_(16).clamp_(min=-MAX_OFFSET_ULPS)


def _apply_offsets(values: Tensor, offsets: Tensor) -> Tensor:
    """Add `offsets` to the bit patterns of fp32 `values`, except for zeros, subnormals and non-finite values.

    At a power of two the step below is half the step above. An offset in bits scales with the step on each side.
    """
    limits = torch.finfo(torch.bfloat16)
    shifted = (values.view(torch.int32) + offsets).view(torch.float32)
    magnitudes = values.abs()
    return torch.where(magnitudes.clamp(limits.smallest_normal, limits.max) == magnitudes, shifted, values)


def _hash_int32(values: Tensor) -> Tensor:
    """Apply a multiply-xorshift bijection whose high bits depend on every input bit. Products wrap modulo 2³²."""
    mixed = values * 0x2C1B3C6D
    mixed ^= (mixed >> 16).bitwise_and_(0xFFFF)  # torch's shift extends the sign
    return mixed.mul_(0x297A2D39)
