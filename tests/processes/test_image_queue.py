"""The order in which calls get an image worker. The workers are stand-ins that the test holds."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from types import SimpleNamespace

import pytest

from mmcore import EngineArgs
from mmcore.child_process import ChildUnavailable
from mmcore.inputs.documents import Document
from mmcore.processes import image_workers
from support.serving import wait_until

PHOTO, ICON = SimpleNamespace(pixels=6_000_000), SimpleNamespace(pixels=64 * 64)


@pytest.fixture
def rig(monkeypatch):
    begun, made, broken = SimpleQueue(), [], Event()

    class Worker:
        def __init__(self, *_):
            self.files, self.process = (), SimpleNamespace(alive=True, kill=self.kill)
            self.ready, self.served = not broken.is_set(), []
            made.append(self)

        def kill(self):
            self.process.alive = False

        def call(self, method, arguments, seconds):
            if not self.ready:
                raise ChildUnavailable("exited as it started")
            self.served.append(arguments[1])
            begun.put((arguments[1], done := Event()))
            assert done.wait(30)

    monkeypatch.setattr(image_workers, "_Worker", Worker)
    monkeypatch.setattr(image_workers, "usable_cores", lambda: 2)
    monkeypatch.setattr(image_workers, "_SLOW_SECONDS", 600)
    workers = image_workers.ImageWorkers(EngineArgs(), SimpleNamespace(takes_images=True))
    with ThreadPoolExecutor(4) as threads:

        def request(name, inspected, images=1, source=b"file"):
            threads.submit(lambda: [workers.cut(source, name, inspected) for _ in range(images)])

        yield SimpleNamespace(
            request=request,
            next=lambda: begun.get(timeout=30),
            waiting=lambda: len(workers._line),
            made=made,
            broken=broken,
        )


def test_requests_take_turns_image_by_image(rig):
    rig.request("many", PHOTO, images=3)
    name, done = rig.next()
    order = [name]
    for waiting, other in enumerate(["second", "third"], 1):
        rig.request(other, PHOTO)
        wait_until(lambda: rig.waiting() == waiting)  # noqa: B023

    for _ in range(4):
        done.set()
        name, done = rig.next()
        order.append(name)
    done.set()

    assert order == ["many", "second", "third", "many", "many"]


@pytest.mark.parametrize(
    ("source", "inspected"),
    [(b"file", PHOTO), (Document.of(b"%PDF-", "a.pdf"), SimpleNamespace(pixels=10_000))],
)
def test_a_small_image_waits_for_no_large_one_and_for_no_process_to_start(rig, source, inspected):
    rig.request("large", inspected, source=source)
    _, large = rig.next()
    rig.request("next large", inspected, source=source)
    wait_until(rig.waiting)

    rig.request("small", ICON)
    _, small = rig.next()

    assert [worker.served for worker in rig.made] == [["small"], ["large"]]
    small.set(), large.set(), rig.next()[1].set()


def test_a_large_image_takes_the_last_worker_if_no_other_starts(rig):
    rig.broken.set()

    rig.request("large", PHOTO)
    rig.next()[1].set()

    assert [worker.served for worker in rig.made] == [["large"], []]


@pytest.mark.parametrize(("cores", "gibibytes", "most"), [(48, 500, 43), (48, 30, 30), (4, 30, 2)])
def test_beside_gpus_the_workers_get_the_cores_that_are_left(
    rig, monkeypatch, cores, gibibytes, most
):
    monkeypatch.setattr(image_workers, "usable_cores", lambda: cores)
    monkeypatch.setattr(image_workers, "available_memory", lambda: gibibytes << 30)
    workers = image_workers.ImageWorkers(
        EngineArgs(), SimpleNamespace(takes_images=True), start=False
    )
    rig.made.clear()

    workers.serve_gpus(4)

    assert (workers._max_workers, len(rig.made)) == (most, min(most, 8))
