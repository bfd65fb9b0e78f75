from contextvars import copy_context

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mmcore import EngineArgs, InvalidRequest
from mmcore.inputs.budget import Reservations
from mmcore.inputs.download_loop import server_loop
from mmcore.inputs.media import MediaLoader
from support.loopback import loopback_server

DATA = b"\xfb\xff\xfe?"


def load(url, **settings):
    return MediaLoader(EngineArgs(**settings)).load_images({1: url}, Reservations())[1]


@pytest.fixture
def site():
    requests = []

    def answer(request):
        requests.append(request)
        port = request.server.server_port
        return {
            "/image": (200, {}, DATA),
            "/moved": (302, {"Location": "/image"}, b""),
            "/loop": (302, {"Location": "/loop"}, b""),
            "/elsewhere": (302, {"Location": f"http://localhost:{port}/image"}, b""),
        }.get(request.path, (404, {}, b""))

    with loopback_server(answer) as url:
        yield url, requests


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64,+//+Pw==",
        "data:image/jpeg;charset=utf-8;base64,+//+Pw==",
        "DATA:;BASE64,-__-Pw",
        " data:image/png;base64,+//+\r\nPw%3D%3D",
        "data:image/png,%FB%FF%FE?",
    ],
)
def test_data_urls_as_clients_write_them(url):
    assert load(url) == DATA


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("data:image/png;base64", "no comma"),
        ("data:;base64,A", "base64"),
        ("photo.jpg", "data:, http:"),
    ],
)
def test_a_malformed_url_is_refused(url, why):
    with pytest.raises(InvalidRequest, match=why):
        load(url)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["QUJD", "QQ==", "QUI=", *"Q/=-%\né\ud800"])).map("".join))
@example("QQ==QQ==")
@example("QUJD" * 40 + "QQ==" + "QUJD" * 40)
def test_the_servers_faster_decoder_reads_what_the_standard_library_does(payload):
    def outcome(loop):
        server_loop.set(loop)
        try:
            return load(f"data:;base64,{payload}")
        except InvalidRequest as error:
            return str(error)

    assert copy_context().run(outcome, object()) == copy_context().run(outcome, None)


def test_a_download_follows_redirects_and_says_who_is_asking(site):
    url, requests = site

    assert load(f"{url}/moved", allowed_media_domains=["127.0.0.1"]) == DATA
    assert requests[-1].headers["User-Agent"].startswith("mmcore/")


def test_a_private_address_is_not_contacted(site):
    url, requests = site

    with pytest.raises(InvalidRequest, match="--allowed-media-domains"):
        load(f"{url}/image")
    assert not requests


@pytest.mark.parametrize(
    ("path", "why"), [("missing", "404"), ("loop", "redirects"), ("elsewhere", "not allowed")]
)
def test_a_failed_download_gives_the_reason(site, path, why):
    with pytest.raises(InvalidRequest, match=why):
        load(f"{site[0]}/{path}", allowed_media_domains=["127.0.0.1"])


def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    allowed = tmp_path / "allowed"
    allowed.mkdir()
    (allowed / "a b").write_bytes(DATA)
    (tmp_path / "secret").write_bytes(b"secret")
    (allowed / "link").symlink_to(tmp_path / "secret")

    assert load((allowed / "a b").as_uri(), allowed_local_media_path=str(allowed)) == DATA
    with pytest.raises(InvalidRequest, match="needs --allowed-local-media-path"):
        load((allowed / "a b").as_uri())
    for path in ("../secret", "link"):
        with pytest.raises(InvalidRequest, match="outside"):
            load(f"{allowed.as_uri()}/{path}", allowed_local_media_path=str(allowed))
