"""Receives from pyzmq's sockets without giving up the GIL.

pyzmq releases it for every frame, and beside a busy Python thread getting it back takes a switch interval.
"""

import ctypes
import mmap

import zmq
from zmq.backend.cython import _zmq

# Symbols resolve through pyzmq's extension to the libzmq that made the sockets. PyDLL keeps the GIL.
_libzmq = ctypes.PyDLL(_zmq.__file__)
_DONTWAIT = int(zmq.DONTWAIT)
_RCVMORE = int(zmq.RCVMORE)


def handle_of(socket: zmq.Socket[bytes]) -> object:
    """What `Receiver.receive` takes. It must not outlive the socket."""
    return ctypes.c_void_p.from_param(socket.underlying)


class Receiver:
    """For one thread, which has blocked signals: an interrupted call would pass for an empty queue."""

    def __init__(self, max_frame_bytes: int) -> None:
        # Only the pages that a frame has touched are resident.
        self._buffer = mmap.mmap(-1, max_frame_bytes, flags=mmap.MAP_PRIVATE)
        self._more = ctypes.c_int()
        self._arguments = (
            ctypes.byref(ctypes.c_char.from_buffer(self._buffer)),
            ctypes.c_size_t.from_param(max_frame_bytes),
            ctypes.byref(self._more),
            ctypes.byref(ctypes.c_size_t(ctypes.sizeof(self._more))),
        )

    def receive(self, handle: object, limit: int) -> list[list[bytes]]:
        """Each message's frames. Fewer than `limit` means that the descriptor will signal the next one."""
        receive, get_option = _libzmq.zmq_recv, _libzmq.zmq_getsockopt
        buffer, more = self._buffer, self._more
        address, capacity, more_address, more_size = self._arguments
        messages = []
        frames = []
        while (size := receive(handle, address, capacity, _DONTWAIT)) >= 0:
            frames.append(buffer[:size])
            get_option(handle, _RCVMORE, more_address, more_size)
            if not more.value:
                messages.append(frames)
                if len(messages) == limit:
                    break
                frames = []
        return messages
