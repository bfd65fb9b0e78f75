"""The guards on image URLs. Names resolve from a table, and only a test's own server is reached."""

import asyncio
import gzip
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import pytest

from mmcore import EngineArgs, InvalidRequest
from mmcore.background import in_background
from mmcore.inputs import media
from mmcore.inputs.budget import Abandoned, Reservations
from mmcore.inputs.download_loop import server_loop
from mmcore.inputs.prompts import PromptBuilder
from mmcore.tokenizing.base import ChatOptions
from support.chats import image_part, user
from support.families import claimed
from support.loopback import loopback_server
from support.serving import wait_until

OURS, OTHER = "127.0.0.1", "127.0.0.2"


class Network:
    def __init__(self, stack):
        self._stack = stack
        self.names = {"images.test": [[OURS]]}  # each look-up's answer; the last one repeats
        self.port, self.requests, self.attempts = None, [], []
        self.over = threading.Event()

    def serve(self, answer):
        def recorded(request):
            self.requests.append(request)
            return answer(request)

        self.port = int(self._stack.enter_context(loopback_server(recorded)).rpartition(":")[2])
        return f"http://images.test:{self.port}"

    def resolve(self, host, port, *_, **__):
        answers = [[host]] if host in (OURS, OTHER) else self.names.get(host)
        if not answers:
            raise socket.gaierror("no such name")
        addresses = answers.pop(0) if len(answers) > 1 else answers[0]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (a, port or 0)) for a in addresses]


@pytest.fixture(autouse=True)
def network(monkeypatch):
    connect = socket.socket.connect

    def connect_to_ours_only(self, address):
        network.attempts.append(address[0])
        if address != (OURS, network.port):
            raise ConnectionRefusedError
        return connect(self, address)

    with ExitStack() as stack:
        network = Network(stack)
        monkeypatch.setattr(socket, "getaddrinfo", network.resolve)
        monkeypatch.setattr(socket.socket, "connect", connect_to_ours_only)
        yield network
        network.over.set()


@pytest.fixture
def ours_is_public(monkeypatch):
    monkeypatch.setattr(media, "is_public", lambda address: address == OURS)


def load(url, hosts=("images.test",), reservations=None, **settings):
    loader = media.MediaLoader(EngineArgs(allowed_media_domains=hosts, **settings))
    return loader.load_images({1: url}, reservations or Reservations())[1]


@pytest.mark.parametrize("how", ["stalls", "drips", "redirects slowly", "resolves slowly"])
def test_one_deadline_covers_the_whole_download(network, monkeypatch, how):
    def drops():
        while not network.over.wait(0.02):
            yield b"."

    def answer(_):
        network.over.wait({"stalls": 60, "redirects slowly": 0.2}.get(how, 0))
        return (302, {"Location": "/"}, b"") if how == "redirects slowly" else (200, {}, drops())

    url, start = network.serve(answer), time.monotonic()
    if how == "resolves slowly":
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: network.over.wait(60))

    with pytest.raises(InvalidRequest, match=r"Image 1 did not download within 0\.5 s"):
        load(url, media_fetch_timeout=0.5)
    assert time.monotonic() - start < 30


def test_a_refused_image_does_not_wait_for_another_that_stalls(network, vision_model):
    url = network.serve(lambda _: (network.over.wait(60) and 404, {}, b""))
    args = EngineArgs(allowed_media_domains=["images.test"], media_fetch_timeout=30)
    prompts = PromptBuilder(args, claimed(vision_model), None, None, 1024)

    with pytest.raises(InvalidRequest, match=r"Image 2 .*no comma"):
        prompts.from_messages([user(image_part(url), image_part("data:"))], ChatOptions())


def test_a_request_that_ends_cancels_its_download(network):
    hung_up, reservations = threading.Event(), Reservations()

    def answer(request):
        request.rfile.read(1)  # returns when the other end closes
        hung_up.set()
        return 404, {}, b""

    url = network.serve(answer)
    loading = in_background(lambda: load(url, reservations=reservations, media_fetch_timeout=600))
    wait_until(lambda: network.requests)

    reservations.close()

    assert isinstance(loading.exception(30), Abandoned)
    assert hung_up.wait(30)


@pytest.mark.parametrize("caller", ["the server", "a notebook"])
def test_the_loop_that_downloads(network, monkeypatch, caller):
    url, loops = network.serve(lambda _: (200, {}, b"image")), []
    monkeypatch.setattr(media, "is_public", lambda _: not loops.append(asyncio.get_running_loop()))

    async def call():
        if caller == "the server":
            server_loop.set(asyncio.get_running_loop())
            assert await asyncio.to_thread(load, url, hosts=None) == b"image"
        else:
            assert load(url, hosts=None) == b"image"
        return asyncio.get_running_loop()

    assert (loops == [asyncio.run(call())]) == (caller == "the server")


def test_look_ups_that_hang_hold_up_no_other_download(network, monkeypatch):
    url, hanging = network.serve(lambda _: (200, {}, b"image")), []

    def resolve(host, *rest, **keywords):
        if host == "slow.test":
            hanging.append(host)
            network.over.wait(60)
        return network.resolve(host, *rest, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    for _ in range(40):  # more than a loop's pool has threads
        in_background(lambda: load("http://slow.test/", hosts=None, media_fetch_timeout=60))
    wait_until(lambda: len(hanging) == 40)

    assert load(url) == b"image"


def test_a_look_up_that_hangs_does_not_hold_up_exit():
    script = """
import socket, threading
from mmcore import EngineArgs
from mmcore.inputs.budget import Reservations
from mmcore.inputs.media import MediaLoader
socket.getaddrinfo = lambda *_, **__: threading.Event().wait()
loader = MediaLoader(EngineArgs(media_fetch_timeout=0.5))
loader.load_images({1: "http://slow.test/"}, Reservations())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)

    assert b"Image 1 did not download within" in done.stderr


@pytest.mark.parametrize("how", ["declared", "undeclared", "compressed"])
def test_the_size_cap(network, how):
    def answer(request):
        data = bytes(int(request.path[1:]))
        if how == "compressed":
            return 200, {"Content-Encoding": "gzip"}, gzip.compress(data)
        return 200, {}, data if how == "declared" else iter([data])

    url = network.serve(answer)

    assert load(f"{url}/1000", max_media_bytes=1000) == bytes(1000)
    with pytest.raises(InvalidRequest, match="--max-media-bytes"):
        load(f"{url}/1001", max_media_bytes=1000)


def test_a_download_that_breaks_off_is_refused(network):
    url = network.serve(lambda _: (200, {"Content-Length": "9"}, iter([b"half"])))

    with pytest.raises(InvalidRequest, match="could not be fetched"):
        load(url)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_to_another_public_host_is_followed(network, ours_is_public, status):
    def answer(request):
        if request.path == "/b?c=%2F":
            return 200, {}, request.headers["Host"].encode()
        return status, {"Location": f"//cdn.test:{network.port}/b?c=%2F"}, b""

    network.names["cdn.test"] = [[OURS]]

    assert load(network.serve(answer), hosts=None) == f"cdn.test:{network.port}".encode()


@pytest.mark.parametrize(
    ("target", "why"),
    [
        ("http://inner.test:{port}/", "private"),
        ("http://mixed.test:{port}/", "private"),
        (f"http://{OTHER}:{{port}}/", "private"),
        ("file:///image.png", "not http"),
        ("http://unknown.test:{port}/", "no such name"),
    ],
)
def test_every_hop_is_checked(network, ours_is_public, target, why):
    network.names |= {"inner.test": [[OTHER]], "mixed.test": [[OURS, OTHER]]}
    url = network.serve(lambda _: (302, {"Location": target.format(port=network.port)}, b""))

    with pytest.raises(InvalidRequest, match=why):
        load(url, hosts=None)
    assert network.attempts == [OURS]


def test_a_name_that_changes_its_address_is_reached_only_where_it_was_checked(
    network, ours_is_public
):
    network.names["images.test"] = [[OURS], [OTHER]]
    url = network.serve(lambda _: (200, {}, b"image"))

    assert load(url, hosts=None) == b"image"
    with pytest.raises(InvalidRequest, match="private"):
        load(url, hosts=None)
    assert network.attempts == [OURS]


def test_the_next_address_is_tried_when_one_refuses(network):
    network.names["images.test"] = [[OTHER, OURS]]

    assert load(network.serve(lambda _: (200, {}, b"image"))) == b"image"


@pytest.mark.parametrize("url", ["http://", "http:", "http://[", "https://a b/", "http://\ud800"])
def test_a_malformed_address_is_refused(network, url):
    with pytest.raises(InvalidRequest, match="Image 1"):
        load(url, hosts=None)
    assert not network.attempts


def test_which_addresses_are_public():
    private = ["0.0.0.0", "10.1.2.3", "100.64.0.1", "127.9.9.9", "169.254.1.1", "172.16.0.1"]
    private += ["192.168.0.1", "198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"]
    private += ["::", "::1", "fc00::1", "fe80::1%1", "fec0::1", "ff0e::1", "::10.0.0.1"]
    private += ["::ffff:10.0.0.1", "64:ff9b::10.0.0.1", "64:ff9b:1::1", "2002:a00:1::"]
    public = ["11.0.0.1", "172.32.0.1", "2600::1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1"]

    assert [address for address in private + public if media.is_public(address)] == public
