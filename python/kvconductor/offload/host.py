"""What crosses between a device and the host, and when crossing is worth it."""

import logging
import sys
import timeit
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, TypeGuard

from kvconductor import _core
from kvconductor.offload.devices import DeviceError, block_hashes, require_integers

if TYPE_CHECKING:
    import torch

_log = logging.getLogger(__name__)


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Never imports torch: whoever has a tensor has done that already."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_host(tensor: torch.Tensor) -> array[int]:
    """A 1-D integer tensor as a buffer that the core reads, in one copy."""
    import torch

    require_integers(tensor, dimensions=(1,))
    values = array("q", [0]) * len(tensor)
    if values:
        torch.frombuffer(values, dtype=torch.int64).copy_(tensor)
    return values


def device_hashes(tensor: torch.Tensor, block_size: int | None) -> array[int] | None:
    """One prompt's hashes, computed on its device; None where a query should send the tokens instead."""
    if tensor.is_cpu or not block_size:
        return None
    require_integers(tensor, dimensions=(1,))
    try:
        return to_host(block_hashes(tensor, block_size))
    except DeviceError as error:
        _warn_once(str(error))
        return None


class HostHasher:
    """`kvconductor.block_hashes` for a host that has a device to spare.

    The first prompt of each block size and order of length is timed both ways, copies included. Later ones
    go to the device only if it won.
    """

    def __init__(self, device: torch.device | str) -> None:
        self._device = device
        self._fastest: dict[tuple[int, int], Callable[[Sequence[int], int], list[int]]] = {}

    def __call__(self, token_ids: Sequence[int], block_size: int) -> list[int]:
        kind = (block_size, len(token_ids).bit_length())
        if kind not in self._fastest:
            on_cpu = _best_time(partial(_core.block_hashes, token_ids, block_size))
            on_device = _best_time(partial(self._on_device, token_ids, block_size))
            self._fastest[kind] = self._on_device if on_device < on_cpu else _core.block_hashes
        return self._fastest[kind](token_ids, block_size)

    def _on_device(self, token_ids: Sequence[int], block_size: int) -> list[int]:
        import torch

        if len(token_ids) < block_size:
            return []
        tokens = torch.frombuffer(bytearray(_core.pack_tokens(token_ids)), dtype=torch.int32)
        hashes = to_host(block_hashes(tokens.to(self._device), block_size))
        return memoryview(hashes).cast("B").cast("Q").tolist()


def _best_time(call: Callable[[], object]) -> float:
    # The first run pays for the device's check and warm-up.
    return min(timeit.repeat(call, number=1, repeat=3))


@cache
def _warn_once(reason: str) -> None:
    _log.warning("%s; queries copy its tokens to the host instead", reason)
