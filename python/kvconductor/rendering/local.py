"""Sets up the core's renderer from a model's files."""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvconductor._core import LocalRenderer
from kvconductor.errors import InvalidInputError, NotRenderableError
from kvconductor.rendering.files import ModelFiles
from kvconductor.rendering.pipeline import build_pipeline


def load(
    model: str | os.PathLike[str], engine: str, template: str | None, options: Mapping[str, Any]
) -> LocalRenderer:
    """`options` are those of the core that do not come from the files."""
    # Loading frees a million small blocks. Each thread has a heap of its own in glibc, and in the caller's
    # they would slow down the allocations of every later request.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_load, ModelFiles(model), engine, template, options).result()


def _load(files: ModelFiles, engine: str, template: str | None, options: Mapping[str, Any]) -> LocalRenderer:

    def template_or_reason(*, with_tools: bool) -> dict[str, str]:
        try:
            return {"Ok": files.template(engine, template, with_tools=with_tools)}
        except NotRenderableError as error:
            return {"Err": str(error)}

    try:
        pipeline = build_pipeline(files, engine)
        from_files = {
            "chat_template": template_or_reason(with_tools=False),
            "tool_template": template_or_reason(with_tools=True),
            "special_tokens": json.dumps(pipeline.special_tokens),
            "prefix_ids": pipeline.prefix_ids,
            "suffix_ids": pipeline.suffix_ids,
            "bos_id": pipeline.bos_id,
            "native_context": files.context_length(),
        }
    except InvalidInputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise InvalidInputError(
            f"model: the files of {files.name} are not as transformers writes them: {error!r}"
        ) from None
    return LocalRenderer(json.dumps(pipeline.description), {**options, **from_files, "engine": engine})
