"""Hashing on a device, once it has shown that it computes what the CPU does."""

import importlib
import os
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from kvconductor import _core
from kvconductor.errors import InvalidInputError

if TYPE_CHECKING:
    import torch

# One size for each branch of XXH3. A device is held to all of them, and to each size that it is used with.
_PROBE_SIZES = (1, 4, 16, 48, 300)
_passed: set[tuple[torch.device, int]] = set()
_refused: set[torch.device] = set()


class DeviceError(RuntimeError):
    """The device cannot be used for hashing; the message says why."""


def npu_device(index: int = 0) -> torch.device:
    """Loads torch-npu and returns a checked Ascend device, or raises DeviceError."""
    # Without this, a torch-npu that lacks its drivers breaks `import torch` itself.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    try:
        import torch

        backend = importlib.import_module("torch_npu")
    except Exception as error:
        raise DeviceError(
            f"torch-npu (the `npu` extra, which needs CANN) cannot be loaded: {error}"
        ) from error
    if not backend.npu.is_available():
        raise DeviceError("torch-npu is installed but finds no NPU")
    device = torch.device("npu", index)
    _check(device, _PROBE_SIZES[0])
    return device


def block_hashes(
    tensor: torch.Tensor,
    block_size: int,
    *,
    lengths: Sequence[int] | torch.Tensor | None = None,
    padding_side: Literal["right", "left"] = "right",
) -> torch.Tensor:
    """The bit patterns of the content hashes as int64, computed where `tensor` lives.

    A 2-D tensor has one prompt a row and gives one row each. If its rows are padded, `lengths` counts their
    real tokens: row `i` then starts with `lengths[i] // block_size` hashes, and zeros follow.
    """
    import torch

    from kvconductor.offload.xxh3 import hash_rows

    require_integers(tensor, dimensions=(1, 2))
    if isinstance(block_size, bool) or not isinstance(block_size, int) or block_size < 1:
        raise InvalidInputError(f"block_size: expected a positive integer, got {block_size!r}")
    if padding_side not in ("right", "left"):
        raise InvalidInputError(f"padding_side: expected 'right' or 'left', got {padding_side!r}")
    rows = tensor if tensor.dim() == 2 else tensor[None]
    width = rows.shape[1]
    blocks = width // block_size
    real = None if lengths is None else _lengths(lengths, rows)
    if not blocks or not len(rows):
        return torch.empty((*tensor.shape[:-1], blocks), dtype=torch.int64, device=tensor.device)

    _check(tensor.device, block_size)
    if real is not None and padding_side == "left":
        columns = torch.arange(width, device=tensor.device) + (width - real)
        rows = rows.to(torch.int64).gather(1, columns.clamp(max=width - 1))
    hashes = hash_rows(rows[:, : blocks * block_size].reshape(-1, block_size)).reshape(len(rows), blocks)
    if real is not None:
        ends = torch.arange(1, blocks + 1, device=tensor.device) * block_size
        hashes = hashes.masked_fill(ends > real, 0)
    return hashes if tensor.dim() == 2 else hashes[0]


def require_integers(tensor: torch.Tensor, dimensions: tuple[int, ...], name: str = "tensor") -> None:
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise InvalidInputError(f"{name}: expected a torch tensor, got {type(tensor).__name__}")
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise InvalidInputError(f"{name}: expected integers, got {tensor.dtype}")
    if tensor.dim() not in dimensions:
        expected = " or ".join(f"{count}-D" for count in dimensions)
        raise InvalidInputError(f"{name}: expected {expected}, got shape {tuple(tensor.shape)}")


def _lengths(lengths: Sequence[int] | torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    import torch

    given = torch.as_tensor(lengths)
    require_integers(given, dimensions=(1,), name="lengths")
    real = given.to(torch.int64)
    count, width = rows.shape
    if len(real) != count or bool(((real < 0) | (real > width)).any()):
        raise InvalidInputError(f"lengths: expected {count} numbers from 0 to {width}")
    return real.to(rows.device)[:, None]


def _check(device: torch.device, block_size: int) -> None:
    if device in _refused:
        raise DeviceError(f"{device} failed the comparison with the CPU, so it is not used for hashing")
    if (device, block_size) in _passed:
        return
    for size in (*_PROBE_SIZES, block_size):
        if (device, size) not in _passed:
            try:
                _compare(device, size)
            except RuntimeError as error:
                _refused.add(device)
                raise DeviceError(f"{device} is not used for hashing: {error}") from error
            _passed.add((device, size))


def _compare(device: torch.device, block_size: int) -> None:
    import torch

    from kvconductor.offload.xxh3 import hash_rows

    # No accelerator promises that int64 arithmetic wraps, so use words that overflow it.
    generator = random.Random(block_size)
    tokens = [0] * block_size + [2**32 - 1] * block_size
    tokens += [generator.getrandbits(32) for _ in range(6 * block_size)]
    hashes = hash_rows(torch.tensor(tokens, device=device).reshape(-1, block_size))
    if [value % 2**64 for value in hashes.tolist()] != _core.block_hashes(tokens, block_size):
        raise RuntimeError(f"its hashes differ from the CPU's at block size {block_size}")
