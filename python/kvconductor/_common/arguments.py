"""What `Conductor` and the clients do alike with their arguments."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvconductor._common.prompt import Prompt
from kvconductor.errors import InvalidInputError
from kvconductor.offload import device_hashes, is_tensor, to_host

# A list of ints, an integer buffer (NumPy, `array`), a torch tensor on any device, or for `query` a Prompt.
type Integers = Any
type Media = Sequence[Mapping[str, Any]]


def unpacked(
    prompt: Prompt, lora_name: str | None, cache_salt: str | None, predict: bool
) -> tuple[Integers, str | None, str | None, bool]:
    """The same arguments, for a rendered prompt. A partial one is a prefix, and so cannot be predicted."""
    return (
        prompt.token_ids,
        lora_name or prompt.lora_name,
        cache_salt or prompt.cache_salt,
        predict and not prompt.partial,
    )


def on_host(values: Integers) -> Integers:
    return to_host(values) if is_tensor(values) else values


def hashed_on_device(token_ids: Integers, block_size: int | None) -> Sequence[int] | None:
    """The hashes of a prompt that lives on a device, else None.

    Ask for them with `in_tokens` and this `block_size`. That is refused where it would not be the answer of
    the tokens; then ask for `on_host(token_ids)`.
    """
    return device_hashes(token_ids, block_size) if is_tensor(token_ids) else None


def events_body(
    instance_id: str, events: Iterable[Mapping[str, Any]], model: str | None, tenant_id: str | None
) -> bytes:
    """The body of `POST /events`."""
    try:
        batch = {"instance_id": instance_id, "model_name": model, "tenant_id": tenant_id, "events": [*events]}
        return json.dumps(batch, default=_as_list).encode()
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"events: {error}") from None


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return value.tolist()
