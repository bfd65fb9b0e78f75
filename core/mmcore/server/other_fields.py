"""What becomes of a request's fields that its route does not implement.

They are OpenAI's, Anthropic's, vLLM's and other servers'. One is refused only if ignoring it would
give a wrong answer.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmcore.compat.rules import NoEffect, Refused, Table
from mmcore.errors import InvalidRequest
from mmcore.log import note_no_effect

_USE_SAMPLERS = "Use temperature, top_p, top_k or min_p."
_USE_PENALTIES = "Use repetition_penalty or repetition_detection."

_CHANGE_THE_PROMPT = (
    Refused(
        "this route takes its prompt from another field",
        "messages prompt system documents suffix prompt_embeds previous_input_messages",
        remedy="Put the text there.",
    ),
    Refused(
        "images come in messages",
        "image images image_data multi_modal_data",
        harmless=[{"context_compression": how} for how in ("auto", "enabled", "disabled")],
        remedy="Send each as a part of a chat message.",
    ),
    Refused(
        "the server's chat template writes the whole prompt",
        "chat_template add_special_tokens",
        remedy="Restart with --chat-template, or send your own prompt to /v1/completions.",
    ),
    Refused(
        "this route does not take tools in that form",
        "tools tool_choice functions function_call",
        harmless=("none", "auto"),
        remedy="Send tools and tool_choice to /v1/chat/completions.",
    ),
)

_CHANGE_THE_ANSWER = (
    Refused(
        "answers are sampled, and each is returned",
        "best_of num_beams",
        harmless=(1,),
        remedy="Ask for n answers with logprobs, and choose among them.",
    ),
    Refused("there is no beam search", "use_beam_search", remedy="Ask for n answers."),
    Refused(
        "that sampler is not implemented",
        """dynatemp_range epsilon_cutoff eta_cutoff mirostat penalty_alpha top_a top_n_sigma
        xtc_probability""",
        harmless=(-1,),
        remedy=_USE_SAMPLERS,
    ),
    Refused(
        "that sampler is not implemented", "tfs_z typical_p", harmless=(1,), remedy=_USE_SAMPLERS
    ),
    Refused(
        "that penalty is not implemented",
        "repeat_penalty encoder_repetition_penalty",
        harmless=(1,),
        remedy=_USE_PENALTIES,
    ),
    Refused(
        "that check of tokens is not implemented",
        "dry_multiplier no_repeat_ngram_size logits_processors",
        remedy=_USE_PENALTIES,
    ),
    Refused("words cannot be banned", "bad_words", remedy="Ban their tokens with logit_bias."),
    Refused(
        "it has another name here",
        "max_new_tokens max_output_tokens n_predict min_new_tokens",
        harmless=(-1,),
        remedy="Use max_tokens or min_tokens.",
    ),
    Refused(
        "answers end only at stop",
        "stop_sequences stop_regex no_stop_trim",
        remedy="Use stop and include_stop_str_in_output.",
    ),
    Refused(
        "an answer's shape is not read from this field",
        "ebnf grammar json_schema regex structural_tag",
        remedy="Use response_format or structured_outputs.",
    ),
    Refused(
        "this route does not give those scores",
        "logprob_token_ids top_logprobs",
        remedy="Use logprobs, and top_logprobs in a chat.",
    ),
    Refused("the reply holds only new text", "echo", remedy="Put your own text before it."),
    Refused(
        "answers are text", "modalities", harmless=(["text"],), remedy='Ask for ["text"] alone.'
    ),
    Refused("there is no moderation model", "moderation", remedy="Leave it out."),
    Refused(
        "a request picks its adapter by `model`",
        "lora_path lora_request",
        remedy="Start the server with --lora-modules name=path, and give that name as the model.",
    ),
    Refused(
        "this route does not keep thoughts apart",
        "reasoning reasoning_effort thinking thinking_token_budget",
        harmless=("none", -1),
        remedy="Leave it out, or use /v1/chat/completions.",
    ),
    Refused(
        "nothing is stored or summarised here",
        "thread compaction",
        remedy="Send the whole conversation each time.",
    ),
)

_HARMLESS = (
    NoEffect(
        "nothing is stored, and all callers are served alike",
        """user safety_identifier user_profile_id workspace_id session_id store metadata
        service_tier speed inference_geo storage_routing access_programs billing_policy
        background_options fallbacks fallback_credit_token server_timeout_minutes resumption
        diagnostics""",
    ),
    NoEffect(
        "prefixes are always cached, and only cache_salt keeps them apart",
        """prompt_cache_key prompt_cache_options prompt_cache_retention cache_control cache_prompt
        kv_transfer_params ec_transfer_params""",
    ),
    NoEffect("tokens are made one by one, and sent as they come", "prediction stream_interval"),
    NoEffect("only the X-Request-Id header names a request", "request_id"),
    NoEffect("only the prompt sets an answer's style", "verbosity personality"),
    NoEffect("there is no beam search", "length_penalty early_stopping"),
    NoEffect("answers are text", "audio"),
    NoEffect("the server runs no tools itself", "web_search_options max_tool_calls"),
    NoEffect("no space is put between special tokens", "spaces_between_special_tokens"),
    NoEffect("an input that is too long is refused, not cut", "truncation"),
    NoEffect(
        "structured output has one back end and one spacing",
        "guided_decoding_backend guided_whitespace_pattern",
    ),
    NoEffect(
        "there is no watermark, expert or logits processor to read it",
        "watermarking routed_experts_prompt_start vllm_xargs",
    ),
    NoEffect(
        "the reply has no place for that",
        "return_token_offsets mm_payload return_mm_kwargs enable_response_messages",
    ),
    NoEffect(
        "this route takes neither messages nor images",
        """add_generation_prompt continue_final_message chat_template_kwargs mm_processor_kwargs
        media_io_kwargs max_image_tokens parallel_tool_calls return_prompt_text""",
    ),
)

WHEN_ANSWERING = Table("", *_CHANGE_THE_PROMPT, *_CHANGE_THE_ANSWER, *_HARMLESS)
WHEN_TOKENIZING = Table("", *_CHANGE_THE_PROMPT, *_HARMLESS)


def check_other_fields(fields: Mapping[str, Any], table: Table) -> None:
    for name, value in fields.items():
        if name in table.rule_of and (why := table.rule_of[name].refusal(value)):
            raise InvalidRequest(f"{name} is not supported: {why}", name)
    for name in fields:
        rule = table.rule_of.get(name)
        note_idle_field(name, rule.reason if rule else "this route does not read it")


def note_idle_field(name: str, why: str) -> None:
    note_no_effect(f"The request field {name}", why)
