"""What a daemon does to descriptors, for programs that tests run."""

import fcntl
import gc
import os
import socket

_UNREAD = b"the program's own"


def replace_descriptors(below=40):
    """Put a socket with unread data at each low number. Returns it, its peer, and those numbers.

    Replacing a number closes and reuses it in one step, so gputrace cannot get it back in between.
    """
    pair = [socket.socket(fileno=_moved_up(end)) for end in socket.socketpair()]
    pair[1].sendall(_UNREAD)
    for number in range(3, below):
        os.dup2(pair[0].fileno(), number)
    return *pair, range(3, below)


def _moved_up(end):
    with end:
        return fcntl.fcntl(end, fcntl.F_DUPFD, 200)


def check_untouched(own):
    """Nothing was closed, read, written, shut down or made non-blocking."""
    ours, peer, numbers = own
    gc.collect()
    assert all(os.path.sameopenfile(number, ours.fileno()) for number in numbers)
    assert os.get_blocking(ours.fileno()) and ours.recv(100, socket.MSG_DONTWAIT) == _UNREAD
    ours.sendall(b"first")
    assert peer.recv(100) == b"first"
