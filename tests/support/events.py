"""Events as vLLM and the pools send them, and blocks of four tokens to fill them with."""

A, B, C, D, X = [1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12], [13, 14, 15, 16], [91, 92, 93, 94]


def stored(hashes, tokens, parent=None, *, block_size=4, medium="GPU", **fields):
    return {
        "type": "BlockStored",
        "block_hashes": list(hashes),
        "parent_block_hash": parent,
        "token_ids": list(tokens),
        "block_size": block_size,
        "lora_id": None,
        "medium": medium,
        "lora_name": None,
        **fields,
    }


def removed(hashes, *, medium="GPU", **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": medium, **fields}


def cleared():
    return {"type": "AllBlocksCleared"}


def pool_event(kind, hashes=(), *, backend_id="127.0.0.1", medium="cpu", **fields):
    """`kind` is stored, removed or cleared."""
    return {
        "event_id": 1,
        "event_type": kind,
        "seq_hashes": list(hashes),
        "backend_id": backend_id,
        "medium": medium,
        **fields,
    }
