"""Scripts that were written for vLLM, with only the package's name changed."""

import base64
import io
import pickle
import subprocess
import sys
from dataclasses import asdict
from importlib import import_module

import pytest
from PIL import Image

from mmcore import LLM, EngineArgs, InvalidRequest, SamplingParams, StartupError
from mmcore.compat.import_paths import ALIASES
from support.chats import data_url, encoded, greedy, picture, user
from support.loopback import loopback_server


def tokens(results):
    return results[0].outputs[0].token_ids


def test_idle_arguments_change_no_answer_and_are_logged_once(llm, vision_model, log):
    idle = {"enable_expert_parallel": False, "runner": "generate"}
    other = LLM.from_engine_args(EngineArgs(vision_model, dtype="float32", **idle))
    messages = [user(picture(), "what")]

    for _ in range(2):
        params = greedy(spaces_between_special_tokens=False, bad_words=[], best_of=1)
        chat = other.chat(messages, params, lora_request=None, chat_template_content_format="auto")
        text = other.generate("fox", params, lora_request=None, tokenization_kwargs={})

    assert tokens(chat) == tokens(llm.chat(messages, greedy()))
    assert tokens(text) == tokens(llm.generate("fox", greedy()))
    for name in ("--runner", "spaces_between_special_tokens", "chat_template_content_format"):
        assert log.text.count(f"{name} has no effect") == 1


def test_arguments_that_would_change_the_answer_are_refused(llm):
    from mmcore.lora.request import LoRARequest

    adapter = LoRARequest("mine", 1, "/adapters/mine")
    with pytest.raises(InvalidRequest, match=r"lora_request .*enable_lora"):
        llm.generate("fox", lora_request=adapter)
    with pytest.raises(InvalidRequest, match="lora_request"):
        llm.llm_engine.add_request("a", "fox", lora_request=adapter)
    with pytest.raises(InvalidRequest, match=r"bad_words .*logit_bias"):
        SamplingParams(bad_words=["fox"])
    with pytest.raises(InvalidRequest, match="bad_words"):
        SamplingParams().bad_words = ["fox"]
    with pytest.raises(StartupError, match=r"logits_processors.*repetition_detection"):
        LLM("any/model", logits_processors=[object])
    assert not llm.llm_engine.has_unfinished_requests()


def test_a_misspelt_argument_gets_a_suggestion(llm):
    with pytest.raises(TypeError, match="Did you mean max_model_len"):
        LLM(max_model_length=5)
    with pytest.raises(TypeError, match="Did you mean max_tokens"):
        SamplingParams(max_new_tokens=5)
    with pytest.raises(TypeError, match="Did you mean sampling_params"):
        llm.generate("fox", sampling_param=None)


def test_older_names_of_structured_output():
    from mmcore.sampling_params import GuidedDecodingParams

    choice = GuidedDecodingParams(choice=["a"], backend="xgrammar")
    assigned = SamplingParams()
    assigned.guided_decoding = choice

    assert assigned.structured_outputs.choice == ["a"]
    assert pickle.loads(pickle.dumps(assigned)) == SamplingParams(guided_decoding=choice)


def test_image_settings_for_a_whole_call_yield_to_a_prompts_own(llm):
    prompt = {"prompt": "<image>", "multi_modal_data": {"image": picture()}}
    one_tile, own = {"do_image_splitting": False}, {"mm_processor_kwargs": {}}

    shared, kept = llm.generate([prompt, prompt | own], greedy(), mm_processor_kwargs=one_tile)

    [plain] = llm.generate(prompt, greedy())
    assert len(shared.prompt_token_ids) < len(kept.prompt_token_ids) == len(plain.prompt_token_ids)


def test_an_engine_aborts_by_vllms_keyword_and_has_a_tokenizer(llm):
    engine = llm.llm_engine
    engine.add_request("a", "fox", greedy(), arrival_time=1.0)
    engine.abort_request(request_ids=["a"])

    assert not engine.has_unfinished_requests()
    assert engine.get_tokenizer().eos_token == "</s>"


def test_a_script_adds_the_engines_flags_to_its_own_parser():
    from mmcore.utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--num_prompts", type=int)
    parser.set_defaults(model="my/model")

    options = parser.parse_args(["--num-prompts", "3", "--max_model_len=2K", "--async-scheduling"])

    assert vars(options).pop("num_prompts") == 3 and options.dtype == "auto"
    expected = asdict(EngineArgs("my/model", max_model_len=2048))
    assert (
        asdict(EngineArgs.from_cli_args(options)) == asdict(EngineArgs(**vars(options))) == expected
    )


@pytest.mark.parametrize(
    ("path", "name", "ours"),
    [
        ("engine.arg_utils", "EngineArgs", "EngineArgs"),
        ("engine.arg_utils", "AsyncEngineArgs", "EngineArgs"),
        ("engine.async_llm_engine", "AsyncLLMEngine", "AsyncLLMEngine"),
        ("v1.engine.async_llm", "AsyncLLM", "AsyncLLMEngine"),
        ("entrypoints.llm", "LLM", "LLM"),
        ("inputs", "TokensPrompt", "TokensPrompt"),
        ("inputs.data", "TextPrompt", "TextPrompt"),
        ("outputs", "RequestOutput", "RequestOutput"),
        ("logprobs", "Logprob", "Logprob"),
    ],
)
def test_vllms_import_paths_give_our_classes(path, name, ours):
    assert getattr(import_module(f"mmcore.{path}"), name) is getattr(import_module("mmcore"), ours)


def test_every_alias_imports_and_no_other_path_does():
    for path in ALIASES:
        assert import_module(f"mmcore.{path}").__name__ == f"mmcore.{path}"
    for missing in ("mmcore.engine.arg", "mmcore.v1.engine.core", "json.utils"):
        with pytest.raises(ModuleNotFoundError):
            import_module(missing)


@pytest.mark.parametrize("module", [["openai.api_server"], ["cli.main", "serve"]])
def test_the_server_starts_as_a_module(module):
    command = [sys.executable, "-m", f"mmcore.entrypoints.{module[0]}", *module[1:]]

    run = subprocess.run([*command, "--runner", "pooling"], capture_output=True, text=True)

    assert run.returncode == 1 and "--runner (runner) is not supported" in run.stderr


def test_the_image_helpers(tmp_path):
    from mmcore.multimodal.image import convert_image_mode
    from mmcore.multimodal.utils import encode_image_base64, fetch_image

    image = picture()
    image.save(tmp_path / "a.png")
    with loopback_server(lambda _: (200, {}, encoded(image))) as url:
        for address in (url, (tmp_path / "a.png").as_uri(), data_url(image)):
            assert fetch_image(address).tobytes() == image.tobytes()
    again = Image.open(io.BytesIO(base64.b64decode(encode_image_base64(image))))
    assert again.tobytes() == image.tobytes()
    assert convert_image_mode(Image.new("RGBA", (1, 1)), "RGB").getpixel((0, 0)) == (255, 255, 255)
