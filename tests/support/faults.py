"""Marked requests for the faulty plugin, streams that run beside them, and a server's processes."""

import json
import threading
from contextlib import contextmanager, suppress

import psutil
from PIL import Image

from support.chats import picture, user
from support.faulty_plugin import CASES, FIRST_TOKEN, FIRST_WIDTH, KINDS, RED_AND_GREEN
from support.serving import wait_until

STEP_TIMEOUT = 3
UNMARKED = {FIRST_TOKEN + offset: -100 for offset in range(len(KINDS))}
_LONG = {"max_tokens": 300, "logit_bias": UNMARKED, "temperature": 0}
BYSTANDERS = [
    ([user("the quick brown fox")], _LONG),
    ([user(picture(1), "what is this?")], _LONG),
    ([user(picture(2), "why?")], {**_LONG, "temperature": 0.9, "seed": 3}),
]


def marked(site, kind):
    """Messages and sampling fields."""
    if site == "decode":
        return [user("dog")], {"logit_bias": {FIRST_TOKEN + KINDS.index(kind): 100}}
    number = CASES.index((site, kind))
    image = Image.new("RGB", (FIRST_WIDTH + number, 100), (*RED_AND_GREEN, number))
    return [user(image)], {"logit_bias": UNMARKED}


class Stream(threading.Thread):
    def __init__(self, server, messages, fields):
        super().__init__(daemon=True)
        self._http = server.http
        self._body = {"messages": messages, "ignore_eos": True, "return_token_ids": True, **fields}
        self.tokens, self.text, self.errors = [], "", []
        self.start()

    def run(self):
        body = {**self._body, "stream": True}
        with self._http.stream("POST", "/v1/chat/completions", json=body) as response:
            for line in response.iter_lines():
                if line and line != "data: [DONE]":
                    event = json.loads(line.removeprefix("data: "))
                    self.errors += [event["error"]] if "error" in event else []
                    for choice in event.get("choices", ()):
                        self.tokens += choice.get("token_ids") or []
                        self.text += choice["delta"].get("content") or ""


@contextmanager
def streams_undisturbed(server, expected):
    """The body runs while streams are open, and they must end as they do when nothing happens."""
    server.brake.touch()
    try:
        streams = [Stream(server, *job) for job in BYSTANDERS]
        wait_until(lambda: all(stream.tokens or stream.errors for stream in streams), 120)
        assert all(stream.is_alive() for stream in streams)
        yield streams
    finally:
        server.brake.unlink()
    for stream in streams:
        stream.join(120)
    assert [(s.errors, s.tokens, s.text) for s in streams] == [
        ([], output.token_ids, output.text) for output in expected
    ]


def children(server, name=""):
    found = []
    for child in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if name in " ".join(child.cmdline()) else []
    return found


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def restarts(server):
    return server.http.get("/version").json()["restarts"]


def health(server):
    return server.http.get("/health").status_code
