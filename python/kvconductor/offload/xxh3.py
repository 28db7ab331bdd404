"""XXH3-64 with the content hash's seed, in int64 tensor operations.

An int64 holds the bit pattern of an unsigned value, and products and sums wrap. Ascend cards run shifts
on their slow general-purpose cores, so values stay in 32-bit halves where they can, and a left shift is a
product. The input is always whole tokens, so every read of it is of whole 32-bit words.
"""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

_SEED = 1337
_LOW = 0xFFFFFFFF
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_PRIME32_1 = 0x9E3779B1
_PRIME64_1 = 0x9E3779B185EBCA87
_ACCUMULATORS = (
    0xC2B2AE3D,
    _PRIME64_1,
    0xC2B2AE3D27D4EB4F,
    0x165667B19E3779F9,
    0x85EBCA77C2B2AE63,
    0x85EBCA77,
    0x27D4EB2F165667C5,
    _PRIME32_1,
)
_STRIPE_WORDS = 16
_STRIPES_PER_ROUND = 16


def hash_rows(tokens: Tensor) -> Tensor:
    """Hashes each row of a 2-D integer tensor, taking every element's low 32 bits."""
    words = tokens.to(torch.int64) & _LOW
    width = words.shape[1]
    if width <= 2:
        return _up_to_8_bytes(words)
    if width <= 4:
        return _up_to_16_bytes(words)
    if width <= 32:
        return _up_to_128_bytes(words)
    if width <= 60:
        return _up_to_240_bytes(words)
    return _long(words)


def _up_to_8_bytes(words: Tensor) -> Tensor:
    seed = _SEED ^ (int.from_bytes(_SEED.to_bytes(4, "little"), "big") << 32)
    value = _join(words[:, -1], words[:, 0]) ^ _signed((_read(_SECRET, 8) ^ _read(_SECRET, 16)) - seed)
    value = value ^ _rotate(value, 49) ^ _rotate(value, 24)
    multiplier = _signed(0x9FB21C651E98DF25)
    value = value * multiplier
    value = (value ^ (_shift(value, 35) + 4 * words.shape[1])) * multiplier
    return value ^ _shift(value, 28)


def _up_to_16_bytes(words: Tensor) -> Tensor:
    first = _join(words[:, 0], words[:, 1]) ^ _signed((_read(_SECRET, 24) ^ _read(_SECRET, 32)) + _SEED)
    last = _join(words[:, -2], words[:, -1]) ^ _signed((_read(_SECRET, 40) ^ _read(_SECRET, 48)) - _SEED)
    folded = _fold(*_split(first), *_split(last))
    return _avalanche(_swap_bytes(first) + last + folded + 4 * words.shape[1])


def _up_to_128_bytes(words: Tensor) -> Tensor:
    width = words.shape[1]
    reads: list[tuple[int, int]] = []
    for pair in range((width - 1) // 8 + 1):
        reads += [(4 * pair, 32 * pair), (width - 4 * (pair + 1), 32 * pair + 16)]
    return _avalanche(_mix(words, tuple(reads)).sum(1) + _signed(4 * width * _PRIME64_1))


def _up_to_240_bytes(words: Tensor) -> Tensor:
    width = words.shape[1]
    reads = [(4 * lane, 16 * lane if lane < 8 else 16 * (lane - 8) + 3) for lane in range(width // 4)]
    mixed = _mix(words, (*reads, (width - 4, 119)))
    first_eight = _avalanche(mixed[:, :8].sum(1) + _signed(4 * width * _PRIME64_1))
    return _avalanche(first_eight + mixed[:, 8:].sum(1))


def _mix(words: Tensor, reads: tuple[tuple[int, int], ...]) -> Tensor:
    """One folded product per (first word, offset in the secret)."""
    columns, keys = _mix_plan(reads, words.device)
    keyed = words.index_select(1, columns).reshape(len(words), len(reads), 4) ^ keys
    return _fold(*keyed.unbind(2))


@cache
def _mix_plan(reads: tuple[tuple[int, int], ...], device: torch.device) -> tuple[Tensor, Tensor]:
    columns = [start + step for start, _ in reads for step in range(4)]
    keys = [_halves((_read(_SECRET, at) + _SEED, _read(_SECRET, at + 8) - _SEED)) for _, at in reads]
    return torch.tensor(columns, device=device), torch.tensor(keys, device=device)


def _long(words: Tensor) -> Tensor:
    rows, width = words.shape
    state, stripe_keys, scramble_key, last_key, merge_key = _long_plan(words.device)
    # The last stripe is always read from the end, under a key of its own.
    count = (width - 1) // _STRIPE_WORDS
    stripes = words[:, : count * _STRIPE_WORDS].reshape(rows, count, _STRIPE_WORDS)
    for group in torch.split(stripes, _STRIPES_PER_ROUND, 1):
        state = state + _accumulate(group, stripe_keys[: group.shape[1]])
        if group.shape[1] == _STRIPES_PER_ROUND:
            state = (state ^ _shift(state, 47) ^ scramble_key) * _PRIME32_1
    state = state + _accumulate(words[:, None, -_STRIPE_WORDS:], last_key)
    low, high = _split(state ^ merge_key)
    merged = _fold(low[:, 0::2], high[:, 0::2], low[:, 1::2], high[:, 1::2])
    return _avalanche(merged.sum(1) + _signed(4 * width * _PRIME64_1))


def _accumulate(stripes: Tensor, keys: Tensor) -> Tensor:
    """What (rows, stripes, 16) words add to the eight lanes: a product each, and the neighbour's input."""
    keyed = stripes ^ keys
    products = (keyed[:, :, 0::2] * keyed[:, :, 1::2]).sum(1)
    sums = stripes.sum(1)
    inputs = _join(sums[:, 0::2], sums[:, 1::2])
    return products + inputs.reshape(-1, 4, 2).flip(2).reshape(-1, 8)


@cache
def _long_plan(device: torch.device) -> tuple[Tensor, ...]:
    secret = b"".join(
        ((_read(_SECRET, at) + (-_SEED if at % 16 else _SEED)) % 2**64).to_bytes(8, "little")
        for at in range(0, len(_SECRET), 8)
    )

    def lanes(offset: int) -> list[int]:
        return [_signed(_read(secret, offset + 8 * lane)) for lane in range(8)]

    constants = (
        [_signed(value) for value in _ACCUMULATORS],
        [_halves(lanes(8 * stripe)) for stripe in range(_STRIPES_PER_ROUND)],
        lanes(128),
        _halves(lanes(121)),
        lanes(11),
    )
    return tuple(torch.tensor(values, dtype=torch.int64, device=device) for values in constants)


def _fold(a_low: Tensor, a_high: Tensor, b_low: Tensor, b_high: Tensor) -> Tensor:
    """The two halves of a 128-bit product, XORed."""
    lowest, carry = _split(a_low * b_low)
    cross_low, cross_high = _split(a_high * b_low)
    middle = carry + cross_low + a_low * b_high
    return _join(lowest, middle) ^ (cross_high + _shift(middle, 32) + a_high * b_high)


def _avalanche(value: Tensor) -> Tensor:
    value = (value ^ _shift(value, 37)) * 0x165667919E3779F9
    return value ^ _shift(value, 32)


def _swap_bytes(value: Tensor) -> Tensor:
    for bits, mask in ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF)):
        value = ((value & mask) * 2**bits) | ((value >> bits) & mask)
    return _rotate(value, 32)


def _rotate(value: Tensor, bits: int) -> Tensor:
    return (value * (1 << bits)) | _shift(value, 64 - bits)


def _shift(value: Tensor, bits: int) -> Tensor:
    """A right shift that brings in zeros."""
    return (value >> bits) & ((1 << (64 - bits)) - 1)


def _split(value: Tensor) -> tuple[Tensor, Tensor]:
    return value & _LOW, _shift(value, 32)


def _join(low: Tensor, high: Tensor) -> Tensor:
    return low + high * 2**32


def _halves(values: Iterable[int]) -> list[int]:
    return [(value >> bits) & _LOW for value in values for bits in (0, 32)]


def _read(secret: bytes, offset: int) -> int:
    return int.from_bytes(secret[offset : offset + 8], "little")


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
