"""The routes. A plain `def` runs in a thread, which keeps whatever may block off the event loop."""

import asyncio
import codecs
import contextlib
from collections.abc import AsyncIterator

from fastapi import APIRouter, FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from prometheus_client import generate_latest

from kvconductor import __version__
from kvconductor._common.registration import Registration, WorkerName
from kvconductor.conductor import Conductor
from kvconductor.errors import UnavailableError
from kvconductor.server.access import Guard
from kvconductor.server.extension import Extension
from kvconductor.server.fast_path import answer_headers
from kvconductor.server.metrics import Metrics
from kvconductor.server.openapi import describe
from kvconductor.server.refusals import install_refusals
from kvconductor.server.status import pages
from kvconductor.server.status.history import History
from kvconductor.server.status.report import build_report

_OK = {"status": "ok"}


def create_app(conductor: Conductor, extension: Extension | None = None) -> FastAPI:
    history, metrics = History(conductor.index), Metrics(conductor)
    if extension:
        metrics.registry.register(extension)

    @contextlib.asynccontextmanager
    async def keep_history(_: FastAPI) -> AsyncIterator[None]:
        recording = asyncio.create_task(history.record())
        yield
        recording.cancel()

    app = FastAPI(
        title="kvconductor",
        version=__version__,
        summary="How much of a prompt each worker has cached, and on which tier.",
        lifespan=keep_history,
        openapi_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    _add_queries(app.router, conductor)
    _add_changes(app.router, conductor, metrics)
    _add_views(app.router, conductor, history, metrics, extension)
    _add_pages(app)
    install_refusals(app, Guard(conductor.settings))
    return app


def _add_queries(routes: APIRouter, conductor: Conductor) -> None:
    """On our own port `fast_path` answers these first, and must give the same replies."""

    async def answer(request: Request, *, by_hash: bool) -> Response:
        headers = dict(request.scope["headers"])
        status, content_type, body = conductor.index.answer(
            by_hash,
            await request.body(),
            headers.get(b"content-type", b""),
            request.scope["query_string"],
            headers.get(b"accept", b""),
        )
        extra = answer_headers(conductor.settings) if status == 200 else None
        return Response(body, status, extra, media_type=content_type.decode())

    @routes.post("/query")
    async def query(request: Request) -> Response:
        """How much of a prompt each worker holds."""
        return await answer(request, by_hash=False)

    @routes.post("/query_by_hash")
    async def query_by_hash(request: Request) -> Response:
        """The same from content hashes. `matched_tokens` and `longest_matched` then count blocks."""
        return await answer(request, by_hash=True)


def _add_changes(routes: APIRouter, conductor: Conductor, metrics: Metrics) -> None:
    @routes.post("/register", status_code=201)
    async def register(request: Request) -> Response:
        """Adds one DP rank or one pool, and follows its streams. Repeating it changes nothing."""
        registration = Registration.model_validate_json(await _json_body(request))
        await run_in_threadpool(conductor.add, registration)
        return JSONResponse(_OK, 201)

    @routes.post("/unregister")
    async def unregister(request: Request) -> Response:
        """Removes one DP rank or one pool, with its blocks."""
        worker = WorkerName.model_validate_json(await _json_body(request))
        await run_in_threadpool(conductor.unregister, worker.instance_id, worker.dp_rank)
        return JSONResponse(_OK)

    @routes.post("/events")
    async def events(request: Request) -> Response:
        """Applies a batch of events, or none of it if any is wrong."""
        applied = await run_in_threadpool(metrics.post_events, await _json_body(request))
        return JSONResponse(_OK | {"events_applied": applied})


def _add_views(
    routes: APIRouter, conductor: Conductor, history: History, metrics: Metrics, extension: Extension | None
) -> None:
    @routes.head("/health", include_in_schema=False)
    @routes.get("/health")
    async def health() -> Response:
        """Whether the process answers."""
        return PlainTextResponse("OK")

    @routes.head("/ready", include_in_schema=False)
    @routes.get("/ready")
    async def ready() -> Response:
        """Whether restoring is over and the first replays have ended."""
        if not conductor.ready():
            raise UnavailableError("not ready: still restoring or replaying")
        return PlainTextResponse("OK")

    @routes.get("/workers")
    def workers() -> Response:
        """The registrations, and the size of each model's index."""
        return JSONResponse(conductor.workers())

    @routes.get("/streams")
    def streams() -> Response:
        """The state and the counters of each ZMQ subscription."""
        return JSONResponse({"streams": conductor.streams()})

    @routes.get("/status")
    def status() -> Response:
        """What the status page shows: blocks, streams, recent queries, and findings with their remedies."""
        return JSONResponse(build_report(conductor, history, extension))

    @routes.get("/metrics", name="metrics")
    def scrape() -> Response:
        """Prometheus metrics."""
        return Response(
            generate_latest(metrics.registry), media_type="text/plain; version=0.0.4; charset=utf-8"
        )

    @routes.get("/snapshot")
    def snapshot() -> Response:
        """The registrations, the index and each stream's position, for a replica that is starting."""
        return Response(conductor.snapshot(), media_type="application/octet-stream")


def _add_pages(app: FastAPI) -> None:
    def page(request: Request) -> Response:
        return pages.response(request.scope["path"])

    for path in pages.NAMES:
        app.router.add_route(path, page, include_in_schema=False)
    app.router.add_route("/openapi.json", lambda _: JSONResponse(describe(app)), include_in_schema=False)


async def _json_body(request: Request) -> bytes:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and not media_type.endswith("+json"):
        raise HTTPException(415, "Content-Type: must be application/json")
    return (await request.body()).removeprefix(codecs.BOM_UTF8)
