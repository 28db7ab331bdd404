"""Reads a request as far as is needed to say where it may go, and by what it should be placed."""

import asyncio
import contextlib
import re
from dataclasses import dataclass
from typing import Literal

from starlette.types import Scope

from kvconductor._common.prompt import Prompt
from kvconductor._common.registration import WorkerKey
from kvconductor.coordinator import Lease
from kvconductor.errors import InvalidInputError, NotRenderableError, UnavailableError
from kvconductor.gateway import headers
from kvconductor.gateway.catalogue import unknown_model
from kvconductor.gateway.engines import Engine
from kvconductor.gateway.fleet import Fleet
from kvconductor.gateway.models import Model, Worker
from kvconductor.gateway.refusals import no_engine
from kvconductor.gateway.stored_responses import StoredResponses
from kvconductor.rendering import ROUTES, Renderer, Request

RESPONSES = "/v1/responses"
# A longer body takes milliseconds to read, which would hold up every open stream.
_MAX_INLINE_BYTES = 256 * 1024
_BYTES_A_TOKEN = 4
# A picture or a sound takes far fewer tokens than its bytes suggest.
_MAX_GUESSED_TOKENS = 32_768
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r\n]+\r\n){0,4}\r\n([^\r\n]{1,1024})\r\n')


@dataclass(slots=True)
class Placement:
    model: Model
    by: Literal["cache", "load", "stored_response"]
    excluded: tuple[WorkerKey, ...] = ()
    prompt: Prompt | None = None
    guessed_tokens: int = 0
    is_streamed: bool = False
    keepers: list[Worker] | None = None  # of the stored response, which nobody else can stand in for

    def choose(self) -> tuple[Worker, Lease] | None:
        """Books the best worker that is left."""
        router, candidates = self.model.router, self.model.candidates
        excluded = self.excluded
        if self.keepers is not None:
            allowed = {worker.registered_key for worker in self.keepers}
            excluded += tuple(key for key, each in candidates.items() if each.registered_key not in allowed)
        try:
            lease = router.route(self.prompt, prompt_tokens=self.guessed_tokens, exclude=excluded)
        except UnavailableError:
            return None
        except InvalidInputError:  # beyond the index's limits; the engine has its own
            if self.prompt is None:
                raise
            self.prompt, self.by = None, "load"
            return self.choose()
        return candidates[lease.worker], lease

    def avoid(self, engine: Engine) -> None:
        """All of its ranks, since they share its front end."""
        self.excluded += tuple(key for key, each in self.model.candidates.items() if each.engine is engine)


async def place(fleet: Fleet, stored: StoredResponses, scope: Scope, body: bytes) -> Placement:
    """Raises RefusedError only if no engine could judge the request."""
    path, is_long = scope["path"], len(body) > _MAX_INLINE_BYTES
    request = name = response_id = None
    if body.startswith(b"--"):  # a form, with a sound or a picture
        name = (found := _FORM_MODEL.search(body)) and found[1].decode(errors="replace")
    elif body:
        try:
            request = await asyncio.to_thread(Request, body) if is_long else Request(body)
            name, response_id = request.model or None, request.previous_response_id
        except InvalidInputError:
            pass
    is_streamed = request is not None and request.stream
    guess = min(len(body) // _BYTES_A_TOKEN, _MAX_GUESSED_TOKENS)

    if path != RESPONSES:
        response_id = path.split("/")[3] if path.startswith(RESPONSES + "/") else None
    if response_id and (keepers := await stored.find(response_id, headers.credentials(scope))):
        model = fleet.models[keepers[0].description.names[0]]
        return Placement(model, "stored_response", (), None, guess, is_streamed, keepers)

    if (served := fleet.find(name)) is None:
        raise unknown_model() if fleet.is_whole else no_engine()
    renderer, prompt = served.model.renderer, None
    if request is not None and renderer is not None and path in ROUTES and not response_id:
        prompt = await _render(renderer, request, path, is_long)
    by: Literal["cache", "load"] = "load" if prompt is None else "cache"
    return Placement(served.model, by, served.excluded, prompt, guess, is_streamed)


async def _render(renderer: Renderer, request: Request, route: str, is_long: bool) -> Prompt | None:
    with contextlib.suppress(InvalidInputError, NotRenderableError, UnavailableError):
        if is_long:
            return await asyncio.to_thread(renderer.render, request, route)
        return await renderer.render_async(request, route)
    return None
