"""Waiting for a state instead of for a time. `conductor` is a Conductor or a Client."""

import time


def wait_until(condition, timeout=20.0, explain=lambda: ""):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + timeout
    pause = 0.0005
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s {explain()}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.02)
    return result


def settle(conductor, *publishers, timeout=20.0):
    """Returns once each publisher's streams are live and have dealt with all that it has sent."""
    last_seqs = {each.url: each.last_seq if each.buffer else None for each in publishers}

    def settled():
        streams = [stream for stream in conductor.streams() if stream["endpoint"] in last_seqs]
        return {stream["endpoint"] for stream in streams} == last_seqs.keys() and all(
            (stream["state"], stream["last_seq"]) == ("live", last_seqs[stream["endpoint"]])
            for stream in streams
        )

    wait_until(settled, timeout, explain=lambda: f"wanted {last_seqs}, have {conductor.streams()[:8]}")


def follow(conductor, publisher, instance_id="w1", *, model="m", block_size=4, **options):
    """Registers a worker on `publisher` and waits for its subscription."""
    conductor.register(
        instance_id,
        model=model,
        block_size=block_size,
        endpoints={"npu": publisher.url},
        replay_endpoint=publisher.replay_url,
        **options,
    )
    publisher.wait_for_subscriber()


def register(conductor, instance_id, **options):
    conductor.register(instance_id, **{"model": "m", "block_size": 4} | options)


def listed(conductor):
    return sorted(worker["instance_id"] for worker in conductor.workers()["workers"])


def matched(conductor, tokens, instance_id="w1", dp_rank=0, *, model="m", **options):
    """One worker's matched tokens, or 0."""
    match = conductor.query(model, tokens, **options).get((instance_id, dp_rank))
    return match.matched_tokens if match else 0


def stream_of(conductor, instance_id="w1"):
    (stream,) = (stream for stream in conductor.streams() if stream["instance_id"] == instance_id)
    return stream


def wait_for_stream(conductor, instance_id="w1", **fields):
    """Returns the instance's only stream once it has these values."""

    def reached():
        stream = stream_of(conductor, instance_id)
        return stream if fields.items() <= stream.items() else None

    return wait_until(reached, explain=lambda: f"wanted {fields}, have {stream_of(conductor, instance_id)}")
