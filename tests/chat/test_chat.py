import io
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from mmcore.chat.conversation import printable
from mmcore.cli import main
from support.chats import encoded, picture, say, user
from support.pdfs import BLUE, RED, box, file_part, pdf
from support.serving import wait_until

DOCUMENT = pdf(box(RED), box(BLUE))
BRIEFLY = ("--temperature", "0", "--max-tokens", "6")


def pipe_in(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def said(server, *messages):
    reply = server.chat(messages, max_tokens=6, ignore_eos=False, skip_special_tokens=False)
    return reply.json()["choices"][0]["message"]["content"]


def chunk(text, reason=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": reason}]}


@contextmanager
def scripted_server(*answers, unknown=None):
    """Streams each answer's events in turn. One that is None waits until the client leaves."""
    requests, answers = [], iter(answers)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if unknown in requests[-1]:
                self.send_error(400, f"Unrecognized request argument supplied: {unknown}")
                return
            self.send_response(200 if self.headers["Authorization"] == "Bearer key" else 401)
            self.end_headers()
            for event in next(answers):
                with suppress(OSError):
                    if event is None:
                        self.rfile.read()
                    self.wfile.write(f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            yield ["chat", "--url", url, "--model", "m", "--api-key", "key"], requests
        finally:
            server.shutdown()


@pytest.mark.parametrize("url", [None, "{}", "{}/v1/"])
def test_one_answer_about_an_image_and_a_pdf(command, server, capsys, url):
    Path("a").write_bytes(encoded(picture()))
    Path("b").write_bytes(DOCUMENT)
    words = ["chat", "--image", "a", "--image", "b", *BRIEFLY, "what is", "this"]

    assert (main([*words, "--url", url.format(server.url)]) if url else command(*words)) == 0

    expected = said(server, user(picture(), file_part(DOCUMENT), "what is this"))
    assert capsys.readouterr().out == f"{printable(expected.lstrip())}\n"


def test_piped_lines_are_turns_and_a_failed_one_is_forgotten(command, server, capsys, monkeypatch):
    Path("a b.png").write_bytes(encoded(picture()))
    Path("cut.png").write_bytes(encoded(picture())[:200])
    pipe_in(monkeypatch, "/image a b.png\nwhat\n\n/image cut.png\nwho\nfox\n/clear\ndog\n/exit\nno")

    assert command("chat", *BRIEFLY) == 1

    first = said(server, user(picture(), "what"))
    second = said(server, user(picture(), "what"), say("assistant", first.strip()), user("fox"))
    output = capsys.readouterr()
    answers = (first, second, said(server, user("dog")))
    assert output.out == "".join(f"{printable(text.lstrip())}\n" for text in answers)
    assert "damaged" in output.err


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("flags", [(), ("--no-skip-special-tokens",), ("--skip-special-tokens",)])
def test_special_tokens_are_shown_unless_skipped(command, server, tagged, capsys, remote, flags):
    Path("a").write_bytes(encoded(picture()))
    words = ["chat", "--image", "a", "--temperature", "0", *flags, *tagged.flags]

    assert (main([*words, "--url", server.url, "what"]) if remote else command(*words, "what")) == 0

    expected = tagged.skipped if flags == ("--skip-special-tokens",) else tagged.kept
    assert capsys.readouterr().out == f"{printable(expected.lstrip())}\n"


def test_a_server_that_knows_only_openais_fields_still_answers(capsys):
    with scripted_server([chunk("yes", "stop")], unknown="skip_special_tokens") as (words, _):
        assert main([*words, "what"]) == 0
        assert main([*words, "--no-skip-special-tokens", "what"]) == 1

    assert capsys.readouterr().out == "yes\n"


def test_thoughts_go_to_standard_error_and_are_not_sent_back(capsys, monkeypatch):
    pipe_in(monkeypatch, "one\ntwo\n")
    answer = [{"choices": [{"delta": {"reasoning": "Hm.\x1b"}}]}, chunk("yes", "stop")]
    with scripted_server(answer, answer) as (words, requests):
        assert main(words) == 0

    output = capsys.readouterr()
    assert output.out == "yes\n" * 2 and output.err.count("Hm.\ufffd\n") == 2
    assert requests[1]["messages"][1] == {"role": "assistant", "content": "yes"}


def test_a_dash_stands_for_standard_input(monkeypatch):
    pipe_in(monkeypatch, "one\ntwo\n")
    with scripted_server([chunk("ok", "stop")]) as (words, requests):
        assert main([*words, "--system-prompt", "Be brief.", "Sum up:", "-"]) == 0

    system = {"role": "system", "content": "Be brief."}
    assert requests[0]["messages"] == [system, user("Sum up:\n\none\ntwo")]


def test_an_answer_cannot_drive_the_terminal(capsys):
    answer = [chunk("a\x1b"), chunk("[2J\x9b\x07\rb\u2028\n\tc", "stop")]
    with scripted_server(answer) as (words, _):
        assert main([*words, "hello"]) == 0

    assert capsys.readouterr().out == "a\ufffd[2J\ufffd\ufffdb\u2028\n\tc\n"


@pytest.mark.parametrize(
    ("events", "key", "why"),
    [
        ([], "wrong", "--api-key"),
        ([chunk("a"), {"error": {"message": "It\x1bbroke."}}], "key", "It\ufffdbroke."),
        ([chunk("a")], "key", "before it was complete"),
        (["something else"], "key", "does not speak"),
    ],
)
def test_a_servers_failure_is_explained(refusal, events, key, why):
    with scripted_server(events) as (words, _):
        assert why in refusal(*words, "--api-key", key, "hello")


def test_bad_arguments_are_explained(refusal, server):
    Path("notes").write_text("hello")

    assert "No such file" in refusal("chat", "--image", "gone.png", "hello")
    assert "neither an image nor a PDF" in refusal("chat", "--image", "notes", "hello")
    assert "--dtype has no effect" in refusal("chat", "--url", server.url, "--dtype", "half", "hi")
    assert "Use 'tiny'" in refusal("chat", "--url", server.url, "--model", "other", "hello")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{not_listening.getsockname()[1]}"
        assert "that the server is running" in refusal("chat", "--url", url, "hello")


def test_ctrl_c_stops_the_answer_and_not_the_chat(tmp_path):
    keyboard, terminal = pty.openpty()
    shown = tmp_path / "shown"
    with (
        scripted_server([chunk("Once"), None], [chunk("Fine", "stop")]) as (words, requests),
        shown.open("w") as file,
    ):
        # A child inherits an ignored SIGINT, but not a handler. preexec_fn would need a real fork,
        # which Linux refuses once earlier tests' KV caches have mapped more than the memory.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            command = [sys.executable, "-m", "mmcore", *words]
            chat = subprocess.Popen(command, stdin=terminal, stdout=file)
        finally:
            signal.signal(signal.SIGINT, before)
        try:
            os.write(keyboard, b"story\n")
            wait_until(lambda: "Once" in shown.read_text())
            chat.send_signal(signal.SIGINT)
            os.write(keyboard, b"enough\n\x04")

            assert chat.wait(30) == 0
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(terminal)

    assert shown.read_text() == "Once\nFine\n"
    assert requests[1]["messages"][1] == {"role": "assistant", "content": "Once"}
