"""The routes. Whatever may block runs on a thread, and each kind of work has threads of its own."""

import asyncio
import codecs
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor

from fastapi import APIRouter, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response

from kvconductor import __version__
from kvconductor._common.registration import Registration, WorkerName
from kvconductor.conductor import Conductor
from kvconductor.errors import InvalidInputError, LimitExceededError, UnavailableError
from kvconductor.server.access import Guard
from kvconductor.server.extension import Extension
from kvconductor.server.fast_path import answer_headers
from kvconductor.server.metrics import text
from kvconductor.server.metrics.collector import Metrics
from kvconductor.server.openapi import describe
from kvconductor.server.refusals import install_refusals
from kvconductor.server.status import pages
from kvconductor.server.status.history import History
from kvconductor.server.status.report import Reporter
from kvconductor.server.transport.limits import LimitHits
from kvconductor.server.views import SharedBuild, consume_as_json, giving_way, without_collections

_OK = {"status": "ok"}
_JSON = "application/json"
# A decoded batch can be ten times its body, so long bodies are applied one at a time.
_LONG_BATCH_BYTES = 1 << 20
# A registration has a dozen names and URLs, and JSON may spell a byte with six.
_MOST_NAMES = 12 * 6
_MOST_OTHER_BYTES = 64 << 10


def create_app(
    conductor: Conductor, extension: Extension | None = None, limit_hits: LimitHits | None = None
) -> FastAPI:
    history, limit_hits = History(conductor.index), limit_hits or LimitHits()
    metrics = Metrics(conductor, limit_hits, extension)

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
    _add_probes(app.router, conductor)
    _add_views(app.router, conductor, Reporter(conductor, history, limit_hits, extension), metrics)
    _add_worker_states(app.router, conductor)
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
    changes = ThreadPoolExecutor(32, "changes")  # they wait for the disk or for etcd
    short_batches, long_batches = ThreadPoolExecutor(4, "events"), ThreadPoolExecutor(1, "long-events")

    async def read[T: WorkerName](kind: type[T], request: Request) -> T:
        body, most = await _json_body(request), conductor.settings.max_name_bytes
        # Parsing takes many times a body's size, and holds up queries meanwhile.
        if len(body) > _MOST_NAMES * most + _MOST_OTHER_BYTES:
            raise LimitExceededError(f"body: larger than a registration can be with max_name_bytes ({most})")
        return kind.model_validate_json(body)

    @routes.post("/register", status_code=201)
    async def register(request: Request) -> Response:
        """Adds one DP rank or one pool, and follows its streams. Repeating it changes nothing."""
        registration = await read(Registration, request)
        await asyncio.wrap_future(changes.submit(conductor.add, registration))
        return JSONResponse(_OK, 201)

    @routes.post("/unregister")
    async def unregister(request: Request) -> Response:
        """Removes one DP rank or one pool, with its blocks."""
        worker = await read(WorkerName, request)
        await asyncio.wrap_future(changes.submit(conductor.unregister, worker.instance_id, worker.dp_rank))
        return JSONResponse(_OK)

    @routes.post("/events")
    async def events(request: Request) -> Response:
        """Applies a batch of events, or none of it if any is wrong."""
        body, applied = await _json_body(request), None
        threads = long_batches if len(body) > _LONG_BATCH_BYTES else short_batches
        try:
            applied = await asyncio.wrap_future(threads.submit(conductor.post_events, body))
        finally:
            metrics.events.add_posted(applied)
        return JSONResponse(_OK | {"events_applied": applied})


def _add_probes(routes: APIRouter, conductor: Conductor) -> None:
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


def _add_views(routes: APIRouter, conductor: Conductor, reporter: Reporter, metrics: Metrics) -> None:
    turn = asyncio.Lock()  # two at once would only take longer, and take more from queries

    def view(build: Callable[[], bytes]) -> SharedBuild:
        return SharedBuild(without_collections(build), turn)

    worker_list = view(lambda: consume_as_json(conductor.workers()))
    stream_list = view(lambda: consume_as_json({"streams": giving_way(conductor.iter_streams())}))
    report = view(lambda: consume_as_json(reporter.build()))
    samples = view(metrics.scrape)
    state = SharedBuild(conductor.snapshot, asyncio.Lock())

    @routes.get("/workers")
    async def workers() -> Response:
        """The registrations, and the size of each model's index."""
        return Response(await worker_list.read(), media_type=_JSON)

    @routes.get("/streams")
    async def streams() -> Response:
        """The state and the counters of each ZMQ subscription."""
        return Response(await stream_list.read(), media_type=_JSON)

    @routes.get("/status")
    async def status() -> Response:
        """What the status page shows: blocks, streams, recent queries, and findings with their remedies."""
        return Response(await report.read(), media_type=_JSON)

    @routes.get("/metrics", name="metrics")
    async def scrape() -> Response:
        """Prometheus metrics."""
        return Response(await samples.read(), media_type=text.CONTENT_TYPE)

    @routes.get("/snapshot")
    async def snapshot() -> Response:
        """The registrations, the index and each stream's position, for a replica that is starting."""
        return Response(await state.read(), media_type="application/octet-stream")


def _add_worker_states(routes: APIRouter, conductor: Conductor) -> None:
    last: tuple[object, bytes] = None, b""

    def encode(model: str, tenant_id: str) -> bytes:
        nonlocal last
        states, (last_states, body) = conductor.worker_states(model, tenant_id=tenant_id), last
        if states is not last_states:  # every router asks twice a second, and little changes
            body = consume_as_json({"workers": ((*worker, *state) for worker, state in states.items())})
            last = states, body
        return body

    @routes.get("/worker_states")
    async def worker_states(request: Request) -> Response:
        """For a router: whether each worker of a model is up, and the block size that it uses."""
        fields = request.query_params
        if "model" not in fields:
            raise InvalidInputError("model: missing from the query string")
        body = await asyncio.to_thread(encode, fields["model"], fields.get("tenant_id", "default"))
        return Response(body, media_type=_JSON)


def _add_pages(app: FastAPI) -> None:
    description = functools.cache(lambda: describe(app))

    def page(request: Request) -> Response:
        return pages.response(request.scope["path"])

    for path in pages.NAMES:
        app.router.add_route(path, page, include_in_schema=False)
    app.router.add_route("/openapi.json", lambda _: JSONResponse(description()), include_in_schema=False)


async def _json_body(request: Request) -> bytes:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != _JSON and not media_type.endswith("+json"):
        raise HTTPException(415, "Content-Type: must be application/json")
    return (await request.body()).removeprefix(codecs.BOM_UTF8)
