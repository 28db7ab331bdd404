"""Receives from pyzmq's sockets without giving up the GIL.

pyzmq releases it for every frame, and beside a busy Python thread getting it back takes a switch interval.
`Socket.underlying` is pyzmq's documented way to hand a socket to ctypes.
"""

import ctypes
import inspect
import mmap

import zmq
import zmq.backend

type Message = list[bytes]  # its frames

# Symbols resolve through pyzmq's extension module to the libzmq that made the sockets. PyDLL keeps the GIL.
_libzmq = ctypes.PyDLL(inspect.getfile(zmq.backend.Socket))
_DONTWAIT = int(zmq.DONTWAIT)
_RCVMORE = int(zmq.RCVMORE)


def handle_of(socket: zmq.Socket[bytes]) -> object:
    """What `Receiver.receive` takes. It must not outlive the socket."""
    return ctypes.c_void_p.from_param(socket.underlying)


class Receiver:
    """For one thread, which has blocked signals: an interrupted call would pass for an empty queue."""

    def __init__(self, max_frame_bytes: int) -> None:
        self.received_bytes = 0
        # Only the pages that a frame has touched are resident.
        self._buffer = mmap.mmap(-1, max_frame_bytes, flags=mmap.MAP_PRIVATE)
        self._more = ctypes.c_int()
        self._arguments = (
            ctypes.byref(ctypes.c_char.from_buffer(self._buffer)),
            ctypes.c_size_t.from_param(max_frame_bytes),
            ctypes.byref(self._more),
            ctypes.byref(ctypes.c_size_t(ctypes.sizeof(self._more))),
        )

    def receive(
        self, handle: object, most: int = 32, most_bytes: int = 1 << 18
    ) -> tuple[list[Message], bool]:
        """Returns messages, and whether a limit was reached. If none was, the socket will signal the next.

        The default limits are one socket's turn.
        """
        receive, get_option = _libzmq.zmq_recv, _libzmq.zmq_getsockopt
        buffer, more = self._buffer, self._more
        address, capacity, more_address, more_size = self._arguments
        messages = []
        frames = []
        taken = 0
        while (size := receive(handle, address, capacity, _DONTWAIT)) >= 0:
            frames.append(buffer[:size])
            taken += size
            get_option(handle, _RCVMORE, more_address, more_size)
            if not more.value:
                messages.append(frames)
                if len(messages) == most or taken >= most_bytes:
                    break
                frames = []
        self.received_bytes += taken
        return messages, size >= 0
