"""Arrays in shared memory, and their way through a Channel."""

import errno
import gc
import os
import pickle
import socket

import numpy as np
import pytest

from mmcore.background import in_background
from mmcore.child_process import Channel, OutOfDescriptors
from mmcore.shared_memory import share
from support.descriptors import descriptor_limit, needs_memfd, shared_pixels

pytestmark = needs_memfd
RANDOM = np.random.default_rng(0)
ARRAYS = [
    RANDOM.integers(0, 256, (201, 133, 3), np.uint8),
    RANDOM.random((5, 3), np.float32),
    RANDOM.random((300, 300), np.float32),
    np.empty((0, 3), np.uint8),
]


@pytest.fixture
def line():
    gc.collect()  # what earlier tests left must not be freed while this one counts
    return [*map(Channel, socket.socketpair())]


def through(line, message):
    sending = in_background(line[0].send, message)
    try:
        return line[1].receive(30)
    finally:
        sending.result()


def assert_intact(shared):
    for one, array in zip(shared, ARRAYS, strict=True):
        np.testing.assert_array_equal(one.copy_on_write(), array, strict=True)


def test_a_unix_socket_passes_the_memory_itself(line):
    sent = share(ARRAYS)

    received = through(line, sent)

    assert_intact(received)
    [descriptor] = {one.buffer.descriptor for one in received}
    assert os.path.sameopenfile(descriptor, sent[0].buffer.descriptor)
    assert not os.get_inheritable(descriptor)


def test_tcp_and_plain_pickles_carry_the_bytes():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    sent = share(ARRAYS)

    for received in through([*map(Channel, ends)], sent), pickle.loads(pickle.dumps(sent)):
        assert received[0].buffer.descriptor is None
        assert_intact(received)


def test_the_bytes_go_when_the_system_refuses_to_pass_a_descriptor(line, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ETOOMANYREFS, "too many in flight")

    monkeypatch.setattr(socket.socket, "sendmsg", refuse)

    assert_intact(through(line, share(ARRAYS)))


@pytest.mark.parametrize("why", ["another system", "no descriptor"])
def test_arrays_stay_as_they_are_without_shared_memory(monkeypatch, why):
    if why == "another system":
        monkeypatch.delattr(os, "memfd_create")

    with descriptor_limit(1 if why == "no descriptor" else 8):
        assert share(ARRAYS) is ARRAYS


def test_more_buffers_than_descriptors_arrive_and_leave_most_descriptors_free(line):
    before = shared_pixels()
    sent = share(ARRAYS)

    with descriptor_limit(8) as limit:
        received = [through(line, sent) for _ in range(limit + 1)]
        mapped = [one[0].copy_on_write() for one in received]

        assert 1 < shared_pixels() - before <= limit / 4
    assert all(np.array_equal(array, ARRAYS[0]) for array in mapped)


def test_a_channel_outlives_a_message_whose_descriptor_was_dropped(line):
    sent = share(ARRAYS)

    with descriptor_limit(1), pytest.raises(OutOfDescriptors):
        through(line, [sent, sent])

    assert_intact(through(line, sent))


def test_the_memory_goes_with_its_last_user(line):
    before = shared_pixels()
    array = through(line, share(ARRAYS))[0].copy_on_write()
    assert shared_pixels() > before

    del array

    assert shared_pixels() == before
