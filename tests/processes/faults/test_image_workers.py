import signal

import psutil
import pytest

from mmcore import EngineArgs
from mmcore.api.frontend import open_family
from mmcore.plugin import ImageOptions
from mmcore.processes.image_workers import ImageWorkers
from support.chats import encoded, picture


@pytest.mark.parametrize(("count", "fault"), [(2, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_workers_lost_while_idle_cost_no_request(vision_model, count, fault):
    args, before = EngineArgs(model=vision_model, step_timeout=1), psutil.Process().children()
    workers, call = ImageWorkers(args, open_family(args)), (encoded(picture()), 1, ImageOptions())
    try:
        for worker in [workers._borrow() for _ in range(count)]:
            worker.call("inspect", call, 60)
            workers._give_back(worker)
        for child in {*psutil.Process().children()} - {*before}:
            child.send_signal(fault)

        assert workers.inspect(*call).pixels == 90 * 60
    finally:
        workers.stop()
