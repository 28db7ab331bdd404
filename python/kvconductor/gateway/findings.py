"""What keeps a gateway from saving prefill, and what to do about it."""

from collections.abc import Iterator, Sequence

from kvconductor.gateway.fleet import Fleet
from kvconductor.gateway.workers import WorkerFigures
from kvconductor.server import Check

# Fewer requests prove nothing: an eviction can always come between a prediction and its prefill.
_ENOUGH_REQUESTS = 20
_DRIFTING_SHARE = 0.1
_EMPTY_SHARE, _FULL_SHARE = 0.25, 0.75
_EVENTS_FLAG = """--kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", \
"replay_endpoint": "tcp://*:6557"}'"""

ENGINE_DOWN = Check(
    "engine_down",
    "error",
    "An engine does not answer",
    "It gets requests again as soon as it does. Check that it has started, and its URL.",
)
WORKER_FAILING = Check(
    "worker_failing",
    "error",
    "A worker keeps failing requests",
    "It is left out for a growing time, and then tried again. Its own log says why it fails.",
)
ENGINE_WANTS_KEY = Check(
    "engine_wants_key",
    "warning",
    "An engine will not tell the gateway what it serves",
    "Its adapters and its tokenizer are unknown. Set KVCONDUCTOR_GATEWAY_ENGINE_API_KEY to its API key.",
)
EVENTS = {
    "off": Check(
        "no_events",
        "warning",
        "An engine names no KV event socket",
        f"Its cache is guessed from recent choices, so evictions go unseen. Start it with {_EVENTS_FLAG}. "
        'SGLang takes "publisher": "zmq" in place of the first key. For a vLLM without /kv_event_sources, '
        "also give the gateway --events-port and --replay-port.",
    ),
    "unreachable": Check(
        "events_unreachable",
        "warning",
        "An engine answers, but its KV event socket is out of reach",
        "Its cache is guessed from recent choices. Open the port to the gateway. The engine's endpoint must "
        "be tcp://*:PORT, or tcp://*:0 if its ranks are on several hosts.",
    ),
    "ambiguous": Check(
        "events_ambiguous",
        "warning",
        "Several workers name the same KV event socket",
        "Its events could be any one's, so their caches are guessed from recent choices. Give each engine on "
        "a host its own ports, and list each engine once.",
    ),
}
NO_REPLAY = Check(
    "no_replay",
    "warning",
    "An engine has no replay socket",
    "What it cached before the gateway started stays unknown. "
    'Add "replay_endpoint": "tcp://*:6557" to its --kv-events-config.',
)
RENDERING_DRIFT = Check(
    "rendering_drift",
    "warning",
    "The gateway cannot render a model's prompts as its engines do",
    "It asks an engine to, which is slower. Give it the engines' files and settings with --tokenizer, "
    "--chat-template and --chat-template-kwargs.",
)
HITS_UNREPORTED = Check(
    "hits_unreported",
    "warning",
    "Hits are predicted, but the engine reports none",
    "Start vLLM with --enable-prompt-tokens-details, or SGLang with --enable-cache-report. If it has that "
    "flag, check that prefix caching is on.",
)
PREDICTION_DRIFT = Check(
    "prediction_drift",
    "warning",
    "A worker's hits differ from the predicted ones",
    "Too few mean that blocks are evicted while requests wait, so the fleet is short of cache. Too many mean "
    "missed events, or prompts that are rendered differently: compare them with `kvconductor render`.",
)
THRASHING = Check(
    "cache_thrashing",
    "warning",
    "One cache keeps evicting while another is nearly empty",
    "Check whether the empty worker fails requests or lacks an adapter, and whether other clients reach the "
    "full one without the gateway.",
)


def examine(fleet: Fleet, workers: Sequence[WorkerFigures]) -> Iterator[tuple[Check, str]]:
    for url, why in fleet.unresolved.items():
        yield ENGINE_DOWN, f"{url} ({why})"
    for engine in fleet.engines.values():
        if engine.problem:
            yield ENGINE_DOWN, f"{engine.name} ({engine.problem})"
        elif engine.description and engine.description.wants_key:
            yield ENGINE_WANTS_KEY, engine.name
    up = [each for each in workers if each.worker.engine.is_up]
    for each in up:
        yield from _examine_worker(each)
    for model in fleet.models.values():
        if model.workers and model.renderer and (problem := model.renderer.problem):
            yield RENDERING_DRIFT, f"{model.name} ({problem})"
        yield from _thrashing([each for each in up if each.model == model.name])


def _examine_worker(figures: WorkerFigures) -> Iterator[tuple[Check, str]]:
    worker, lately = figures.worker, figures.lately
    if figures.state == "failing":
        yield WORKER_FAILING, worker.name
    if worker.events in EVENTS:
        yield EVENTS[worker.events], worker.name + (f" ({worker.rank.events})" if worker.rank.events else "")
        return
    if not worker.rank.replay:
        yield NO_REPLAY, worker.name
    wrong = lately["overpredicted_tokens"] + lately["underpredicted_tokens"]
    if lately["reported_requests"] >= _ENOUGH_REQUESTS and wrong > _DRIFTING_SHARE * lately["prompt_tokens"]:
        predicted, actual = (lately[f"{kind}_hit_tokens"] for kind in ("predicted", "actual"))
        if figures.totals["actual_hit_tokens"]:
            yield PREDICTION_DRIFT, f"{worker.name} ({actual:,} tokens hit, {predicted:,} predicted)"
        else:
            yield HITS_UNREPORTED, worker.name


def _thrashing(workers: Sequence[WorkerFigures]) -> Iterator[tuple[Check, str]]:
    """A cache thrashes if it is full, and has lately evicted as much as it holds."""
    full, empty = [], []
    for each in workers:
        held, size = each.cached_tokens, each.worker.description.cache_tokens
        if held is None or size is None:
            continue
        if held >= _FULL_SHARE * size and each.lately["evicted_tokens"] >= held:
            full.append(each.worker.name)
        elif held < _EMPTY_SHARE * size and not each.lately["evicted_tokens"]:
            empty.append(each.worker.name)
    if empty:
        yield from ((THRASHING, f"{name} (beside {empty[0]})") for name in full)
