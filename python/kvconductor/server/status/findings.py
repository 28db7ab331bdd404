"""Why a fleet gets fewer hits than it should, and what to do about it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

type Severity = Literal["error", "warning"]
type Row = Mapping[str, Any]

# Fewer misses in a row are what any new prompts give.
_ENOUGH_QUERIES = 20
# A stream that has lost batches heals with traffic, and this share of doubtful blocks is no longer news.
_DOUBTFUL_SHARE = 0.1
_SKIPPED_SHARE = 0.01
_ENDLESS_REPLAY_SECS = 30
# What a start has lost is made up for by replays and traffic, so it is news only for a while.
_NEWS_SECS = 15 * 60
# The other reasons for skipping an event are part of normal operation.
_HARMFUL_SKIPS = frozenset(
    [
        "undecodable_batch",
        "malformed",
        "unknown_medium",
        "cycle",
        "block_size_mismatch",
        "unknown_model",
        "too_many_backends",
        "engine_event_on_pool",
        "internal_error",
    ]
)


class Check(NamedTuple):
    code: str
    severity: Severity
    title: str
    remedy: str
    # Falsy if all is well, else True or some words to put beside the subject's name.
    # An extension judges for itself, and gives none.
    test: Callable[[Row], object] = bool


def _other_block_size(stream: Row) -> object:
    used, registered = stream["block_size"], stream["registered_block_size"]
    return used != registered and f"{used}, registered as {registered}"


def _harmful_skips(stream: Row) -> object:
    skipped = {reason: count for reason, count in stream["skipped"].items() if reason in _HARMFUL_SKIPS}
    many = sum(skipped.values()) >= _SKIPPED_SHARE * (stream["engine_events"] + stream["pool_events"])
    return many and ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())


def _doubtful_blocks(worker: Row) -> object:
    doubtful = worker["waiting_blocks"] + worker["unconfirmed_blocks"]
    many = doubtful > _DOUBTFUL_SHARE * (doubtful + sum(worker["blocks"].values()))
    # The blocks of an engine that is away are unconfirmed too, and no replay would help those.
    return many and not worker["hidden"] and f"{doubtful:,} hidden"


def _misses_salts(model: Row) -> object:
    return model["salted_stores"] and model["queries"] and not model["salted_queries"]


def _never_hits(model: Row) -> object:
    misses = model["queries"] >= _ENOUGH_QUERIES and not model["hit_queries"]
    return misses and any(model["blocks"].values()) and not _misses_salts(model)


STREAM_CHECKS = (
    Check(
        "never_connected",
        "error",
        "A publisher has never connected",
        "Check that it is running with KV events on, that the registered URL has its host and its rank's "
        "port, and that no firewall is between. One that was given a concrete address needs bind: true.",
        lambda stream: stream["state"] == "connecting" and stream["endpoint"],
    ),
    Check(
        "disconnected",
        "error",
        "A publisher's connection is lost",
        "An engine's blocks are not reported until it is back. If it is gone for good, unregister it.",
        lambda stream: stream["state"] == "disconnected" and stream["endpoint"],
    ),
    Check(
        "index_failed",
        "error",
        "The index failed, and forgot a model's blocks",
        "Answers are too low until traffic has brought the blocks back. Please report it, with the log.",
        lambda stream: "internal_error" in stream["skipped"] and not stream["complete"],
    ),
    Check(
        "replay_never_ends",
        "error",
        "A replay does not end",
        "New events wait behind it, so the worker's answers are out of date. Check the engine's load, and "
        "that replay_endpoint is the replay socket of this rank.",
        lambda stream: stream["replay_seconds"] > _ENDLESS_REPLAY_SECS and stream["replay_endpoint"],
    ),
    Check(
        "replay_unanswered",
        "warning",
        "A publisher is up, but its replay socket does not answer",
        "Batches that are missed stay missing. Check that the engine has replay_endpoint set, that the "
        "registered one has its rank's port, and that no firewall is between.",
        lambda stream: stream["replay_unanswered"] and stream["replay_endpoint"],
    ),
    Check(
        "group_size",
        "warning",
        "A worker matches nothing, because its cache groups' block sizes do not line up",
        "Give the engine a block size that each group's size divides, or is a multiple of.",
        lambda stream: "group_size" in stream["doubts"],
    ),
    Check(
        "answers_may_be_high",
        "warning",
        "A worker's events hide something, so its answers may be too high",
        "For drafter_windows, use vLLM 0.33 or later. For silent_tier, set pool_ttl_secs to the time for "
        "which that tier keeps a block. docs/matching.md explains each doubt.",
        lambda stream: stream["upper_bound"] and (", ".join(stream["doubts"]) or True),
    ),
    Check(
        "block_size_differs",
        "warning",
        "The events' block size differs from the registered one",
        "Token queries are answered rightly, but hashes made with the registered size never match. "
        "Register the size that the events use.",
        _other_block_size,
    ),
    Check(
        "pool_never_joins",
        "warning",
        "A pool's events never join an engine's",
        "A pool block counts once an engine has named the same hash. Check that the engines writing to it "
        "are registered under the same model, and that its keys hold their block hashes.",
        lambda stream: stream["pool_stored_blocks"] and not stream["pool_joined_blocks"],
    ),
    Check(
        "events_skipped",
        "warning",
        "Events cannot be used",
        "Check that the URL is a KV-event socket of a supported version. docs/matching.md has the reasons.",
        _harmful_skips,
    ),
)

WORKER_CHECKS = (
    Check(
        "orphans",
        "warning",
        "Many blocks are orphans or unconfirmed, because batches were missed",
        "They are not reported until traffic confirms them. Enable replay: set replay_endpoint in the engine "
        "and in its registration, or raise the engine's buffer_steps.",
        _doubtful_blocks,
    ),
)

MODEL_CHECKS = (
    Check(
        "unsalted_queries",
        "warning",
        "Engines store salted blocks, but no query has a salt",
        "Send each request's cache_salt with its query, in identity mode v1.",
        _misses_salts,
    ),
    Check(
        "no_hits",
        "warning",
        "The index has blocks, but no query has matched",
        "Query with the tokens that the engine sees, after its chat template and special tokens, and with "
        "the request's lora_name.",
        _never_hits,
    ),
    Check(
        "no_pool",
        "warning",
        "Engines announce writes to a pool, but no pool reports them",
        "Register the pool and turn its events on. If the tier is the engine's own, register the engine "
        'with offload: "own".',
        lambda model: model["announced_blocks"] and not model["pool_events"],
    ),
)

UNSTARTED_CHECKS = (
    Check(
        "not_restored",
        "error",
        "A saved registration cannot be followed",
        "It is kept, and tried again every second. Remove the cause that is named, or unregister it.",
        lambda member: member["reason"] or True,
    ),
)

SERVER_CHECKS = (
    Check(
        "snapshots_fail",
        "error",
        "The state cannot be saved",
        "A restart would lose blocks, and changes may be refused. Make room in state_dir, and check that it "
        "can be written.",
        lambda server: server["saving_error"],
    ),
    Check(
        "state_damaged",
        "warning",
        "A damaged state file was set aside at the start",
        "Check that every worker and pool is registered, and check the disk.",
        lambda server: server["uptime_secs"] < _NEWS_SECS and ", ".join(server["set_aside"]),
    ),
    Check(
        "index_dropped",
        "warning",
        "Saved blocks were dropped at the start",
        "Answers are too low until replays and traffic have brought the blocks back.",
        lambda server: server["uptime_secs"] < _NEWS_SECS and server["index_dropped"],
    ),
    Check(
        "clients_refused",
        "warning",
        "HTTP clients ran into a limit in the last minute",
        "Find the client that opens too many connections, sends too much or stalls, or raise the setting.",
        lambda server: ", ".join(server["limits_hit"]),
    ),
    Check(
        "etcd_away",
        "error",
        "etcd is out of reach",
        "Queries and events go on, but registrations cannot change. Check etcd, its URL and the credentials.",
        lambda server: server["etcd_is_away"],
    ),
    Check(
        "not_ready",
        "warning",
        "The conductor is still restoring or replaying",
        "Answers are too low until it has finished.",
        lambda server: not server["ready"],
    ),
    Check(
        "unknown_model",
        "warning",
        "Queries name a model that is not registered",
        "Query with the modelname and tenant_id of the registrations.",
        lambda server: (count := server["unknown_model"]) and f"{count:,} in the last minute",
    ),
)


def examine(checks: Sequence[Check], row: Row, name: str) -> Iterator[tuple[Check, str]]:
    """The checks that `row` fails, each with how to name the subject."""
    for check in checks:
        if result := check.test(row):
            yield check, f"{name} ({result})" if isinstance(result, str) else name
