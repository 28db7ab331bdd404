"""An engine's two sockets, with the faults that they can have."""

import collections
import threading
import time

import msgpack
import zmq

from tests.support.server import free_port
from tests.support.waiting import wait_until

END_OF_REPLAY = b"\xff" * 8

_context = zmq.Context()
_context.max_sockets = 8192
_context.linger = 0


class Publisher:
    """Numbers batches, publishes them and replays them, as vLLM does. A pool is `replay=False, first_seq=1`.

    `url` names a port (or an ipc:// path) to use; with `connect` it connects there instead of binding.
    `topic_in_replay` chooses between the newer reply layout and the older one.
    """

    def __init__(
        self,
        host="127.0.0.1",
        *,
        replay=True,
        first_seq=0,
        buffer_steps=10_000,
        topic=b"",
        topic_in_replay=True,
        url=None,
        connect=False,
    ):
        self.url = url or f"tcp://{host}:{free_port()}"
        self.replay_url = f"tcp://{host}:{free_port()}" if replay else None
        self.next_seq = first_seq
        self.buffer = collections.deque(maxlen=buffer_steps)  # (number, payload)
        self.replay_requests = []  # the first number of each
        self.replay_faults = []  # one for each coming request: edits its list of (number frame, payload)
        self._topic = topic
        self._reply_prefix = [b"", topic] if topic_in_replay else [b""]
        self._connect = connect
        self._socket = None
        self.open()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def last_seq(self):
        return self.next_seq - 1

    def send(self, *events, drop=False):
        """One batch. With `drop` it is numbered and kept for replay, but never published."""
        return self.send_payload(msgpack.packb([time.time(), events, 0]), drop=drop)

    def send_payload(self, payload, *, drop=False):
        number = self.next_seq
        self.next_seq += 1
        self.buffer.append((number, payload))
        if not drop:
            self.send_frames([self._topic, number.to_bytes(8, "big"), payload])
        return number

    def send_frames(self, frames):
        if self._socket is not None:
            self._socket.send_multipart(frames)

    def wait_for_subscriber(self, count=1):
        """Returns once `count` more subscriptions have arrived; ZMQ drops what is sent before that."""
        while count:
            assert self._socket.poll(20_000), f"nobody subscribed to {self.url}"
            count -= self._socket.recv() == b"\x01"

    def cut(self):
        """Drops every connection; the numbering and the replay buffer go on."""
        self.close()
        self.open()

    def restart(self, first_seq=0):
        """A new process at the same addresses."""
        self.close()
        self.buffer.clear()
        self.next_seq = first_seq
        self.open()

    def open(self):
        self._socket = _socket_at(zmq.XPUB, self.url, self._connect)
        if self.replay_url:
            self._closing = threading.Event()
            router = _socket_at(zmq.ROUTER, self.replay_url)
            self._replayer = threading.Thread(target=self._replay, args=(router,), daemon=True)
            self._replayer.start()

    def close(self):
        if self._socket is None:
            return
        self._socket.close()
        self._socket = None
        if self.replay_url:
            self._closing.set()
            self._replayer.join()

    def _replay(self, router):
        with router:
            while not self._closing.is_set():
                if not router.poll(20):
                    continue
                client, _, first = router.recv_multipart()
                first = int.from_bytes(first, "big")
                replies = [(n.to_bytes(8, "big"), payload) for n, payload in self.buffer.copy() if n >= first]
                replies.append((END_OF_REPLAY, b""))
                if self.replay_faults:
                    replies = self.replay_faults.pop(0)(replies)
                for reply in replies:
                    router.send_multipart([client, *self._reply_prefix, *reply])
                self.replay_requests.append(first)


def _socket_at(kind, url, connect=False):
    socket = _context.socket(kind)
    socket.ipv6 = "[" in url
    socket.sndhwm = 100_000
    if kind == zmq.XPUB:
        socket.xpub_verbose = True

    def attached():  # closing is asynchronous, so the port of a closed socket can stay taken for a moment
        try:
            (socket.connect if connect else socket.bind)(url)
        except zmq.ZMQError as error:
            if error.errno != zmq.EADDRINUSE:
                raise
            return False
        return True

    wait_until(attached)
    return socket
