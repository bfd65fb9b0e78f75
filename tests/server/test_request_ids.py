import pytest

from support.chats import user


def test_every_response_has_an_id_of_its_own(server):
    responses = [
        server.chat([user("a")]),
        server.chat([user("a")], stream=True),
        server.chat([]),
        *map(server.http.get, ["/health", "/metrics", "/nowhere", "/tokenize"]),
    ]

    assert [r.status_code for r in responses] == [200, 200, 400, 200, 200, 404, 405]
    assert len({response.headers["X-Request-Id"] for response in responses}) == len(responses)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (b"job-7/page_2.a:b", True),
        (b"a" * 128, True),
        *((odd, False) for odd in (b"a" * 129, b"", b"a] ERROR b", b"%s", b"caf\xe9", b"<b>")),
    ],
)
def test_a_clients_id_is_kept_if_it_is_plain(server, given, kept):
    answered = server.http.get("/health", headers={"X-Request-Id": given}).headers["X-Request-Id"]

    assert answered.encode() == given if kept else answered.startswith("req_")
