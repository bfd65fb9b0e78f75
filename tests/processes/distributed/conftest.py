import json
import os
import uuid

import pytest

from support.plugins import install_plugin

# Every process imports every plugin, so one that claims nothing can plant faults in the ranks.
SABOTEUR = """
import os, sys, time
from mmcore.plugin import hookimpl

@hookimpl
def mmcore_claim():
    if "torch" not in sys.modules:
        return None
    import torch
    from torch import distributed
    from mmcore.worker import rank_info, startup
    from mmcore.layers import Decoder

    def rank():
        return distributed.get_rank()

    def before(owner, name, act):
        original = getattr(owner, name)
        def changed(*args, **kwargs):
            act(*args)
            return original(*args, **kwargs)
        setattr(owner, name, changed)

    def hang_if(condition):
        return time.sleep(3600) if condition else None

    exec(os.environ["SABOTAGE"], {**globals(), **locals()})
"""


@pytest.fixture
def sabotage(tmp_path):
    """The environment for a server whose ranks run some code first. MARK names its processes."""
    folder = install_plugin(tmp_path, "saboteur", SABOTEUR)

    def environment(code=""):
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        return {"PYTHONPATH": path, "SABOTAGE": code, "MARK": uuid.uuid4().hex}

    return environment


@pytest.fixture
def interrupted_stream():
    def stream(server, messages, interrupt, **fields):
        """A greedy stream's token ids, with `interrupt` called after its first one."""
        body = {
            "messages": messages,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        tokens = []
        with server.http.stream(
            "POST", "/v1/chat/completions", json={**body, **fields, "stream": True}
        ) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    new = json.loads(line[6:])["choices"][0].get("token_ids", [])
                    if new and not tokens:
                        interrupt()
                    tokens += new
        return tokens

    return stream
