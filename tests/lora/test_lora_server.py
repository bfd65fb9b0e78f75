"""A request picks its adapter by `model`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmcore.cli import main
from support.adapters import TOKENS
from support.faults import restarts
from support.processes import engines_of
from support.serving import events, serving, wait_until

NAMES = ["tiny", "tiny", "text", "text", "whole", "whole"]  # for each of the cases


@pytest.fixture(scope="module")
def served(vision_model, adapters):
    whole = json.dumps({"name": "whole", "path": str(adapters.whole.folder)})
    flags = ["--dtype", "float32", "--served-model-name", "tiny", "--max-loras", "1"]
    with serving(
        vision_model, *flags, "--lora-modules", f"text={adapters.text.folder}", whole
    ) as server:
        yield server


def check_chat(server, name, case):
    reply = server.chat(case["messages"], model=name, max_tokens=TOKENS, logprobs=True).json()
    [choice] = reply["choices"]
    assert (reply["model"], choice["token_ids"]) == (name, case["output_token_ids"])
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert logprobs == pytest.approx(case["output_logprobs"], abs=5e-4)


def test_the_adapters_are_listed_with_their_parent(served, adapters):
    cards = served.http.get("/v1/models").json()["data"]

    parents = [("tiny", None), ("text", "tiny"), ("whole", "tiny")]
    assert [(card["id"], card["parent"]) for card in cards] == parents
    assert served.http.get("/v1/models/text").json()["root"] == str(adapters.text.folder)


def test_chats_that_come_at_once_take_turns_in_one_slot(served, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(check_chat, [served] * len(cases), NAMES, cases))


@pytest.mark.parametrize("number", [0, 2, 4])
def test_every_route(served, reference, cases, number):
    name, case = NAMES[number], cases[number]
    text = reference.processor.tokenizer.decode(case["output_token_ids"], skip_special_tokens=True)
    question, common = case["messages"][0]["content"][0]["text"], {"model": name, "temperature": 0}
    ids, messages = case["prompt_token_ids"], case["messages"]

    chunks = events(served.post("/v1/completions", prompt=ids, max_tokens=5, stream=True, **common))
    response = served.post("/v1/responses", input=question, max_output_tokens=5, **common).json()
    message = served.post("/v1/messages", messages=messages, max_tokens=5, **common).json()

    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == text
    assert {reply["model"] for reply in (*chunks, response, message)} == {name}
    assert served.post("/tokenize", messages=messages, model=name).json()["tokens"] == ids


def test_a_client_cannot_name_a_folder(served, adapters, cases):
    reply = served.chat(cases[0]["messages"], model=str(adapters.text.folder))

    assert reply.status_code == 404


def test_an_adapter_may_not_have_the_models_name(vision_model, capsys):
    assert main(["serve", vision_model, "--served-model-name", "a", "--lora-modules", "a=/a"])
    assert "names both the model and an adapter" in capsys.readouterr().err


@pytest.mark.slow
def test_after_a_restart_an_adapter_that_has_gone_fails_alone(adapters, cases, tmp_path):
    copy = shutil.copytree(adapters.text.folder, tmp_path / "copy")
    model = str(adapters.whole.folder)
    with serving(model, "--dtype", "float32", "--lora-modules", f"text={copy}") as server:
        shutil.rmtree(copy)
        check_chat(server, "text", cases[3])

        engines_of(server.process.pid)[0].kill()
        wait_until(lambda: restarts(server) == 1, 120)

        check_chat(server, model, cases[5])
        assert str(copy) in server.chat(cases[2]["messages"], model="text").text
        check_chat(server, model, cases[4])
        assert restarts(server) == 1


@pytest.mark.slow
def test_a_batch_file(vision_model, adapters, cases, tmp_path):
    fields = {"temperature": 0, "max_tokens": TOKENS, "ignore_eos": True, "return_token_ids": True}
    names = [vision_model, *["text"] * 2, "misspelt"]
    with (tmp_path / "in.jsonl").open("w") as file:
        for number, (name, case) in enumerate(zip(names, cases[1:5], strict=True)):
            body = {"model": name, "messages": case["messages"], **fields}
            line = {"custom_id": number, "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)
    flags = ["--model", vision_model, "--dtype", "float32", "-o", str(tmp_path / "out.jsonl")]

    main(
        ["batch", str(tmp_path / "in.jsonl"), *flags, f"--lora-modules=text={adapters.text.folder}"]
    )

    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    *answered, misspelt = sorted(rows, key=lambda row: row["custom_id"])
    answers = [row["response"]["body"]["choices"][0]["token_ids"] for row in answered]
    assert answers == [case["output_token_ids"] for case in cases[1:4]]
    assert misspelt["error"]["code"] == "model_not_found"
