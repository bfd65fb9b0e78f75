"""Every flag and argument of vLLM 0.32, and older ones that published commands still use.

A name is refused only if ignoring it would give a wrong answer, or start something other than what
was asked for. After a change here, `python tests/compat/vllm_page.py` rewrites docs/vllm.md.
"""

from __future__ import annotations

from mmcore.compat.rules import NoEffect, Refused, Table

_NO_PROCESSORS = "custom logits processors are not run"
_USE_PENALTIES = "Against repetition, use repetition_detection or a penalty."

# Flags of `vllm serve`, and arguments of LLM and EngineArgs.
SETTINGS = Table(
    """
    model served_model_name revision download_dir hf_token hf_overrides tokenizer tokenizer_revision
    tokenizer_mode config_format load_format chat_template default_chat_template_kwargs
    generation_config override_generation_config dtype quantization seed max_model_len max_num_seqs
    max_num_batched_tokens max_logprobs scheduling_policy limit_mm_per_prompt language_model_only
    rope_scaling rope_theta media_io_kwargs mm_processor_kwargs allowed_local_media_path
    allowed_media_domains gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override
    enable_prefix_caching enforce_eager attention_backend tensor_parallel_size data_parallel_size
    distributed_executor_backend config host port api_key allowed_origins root_path ssl_keyfile
    ssl_certfile ssl_ca_certs ssl_cert_reqs ssl_ciphers enable_ssl_refresh disable_log_requests
    disable_uvicorn_access_log disable_access_log_for_endpoints uvicorn_log_level reasoning_parser
    model_impl enable_lora lora_modules max_loras max_lora_rank max_cpu_loras speculative_config
    spec_method spec_model spec_tokens
    """,
    # The model
    NoEffect("a checkpoint's code is never run", "code_revision", "trust_remote_code"),
    NoEffect("only a server gives the model a name", lists="served_model_name"),
    NoEffect("the tokenizer is always loaded", switches="skip_tokenizer_init"),
    NoEffect(
        "only the weights in use are downloaded, and they are mapped from their files",
        """safetensors_load_strategy safetensors_prefetch_num_threads pt_load_map_location
        safetensors_prefetch_block_size max_parallel_loading_workers model_loader_extra_config""",
        "use_tqdm_on_load",
        "ignore_patterns",
    ),
    NoEffect(
        "weights keep their type, unless --quantization is int8 or int4",
        """quantization_config mm_encoder_attn_dtype mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin""",
        "allow_deprecated_quantization",
    ),
    NoEffect(
        "no family has experts",
        """moe_backend all2all_backend elastic_ep_max_dp_size eplb_config expert_placement_strategy
        aux_output_config""",
        """enable_expert_parallel enable_ep_weight_filter enable_elastic_ep enable_eplb
        enable_return_routed_experts""",
    ),
    NoEffect(
        "no family has the kind of layer that it tunes",
        """mamba_config mamba_backend mamba_block_size mamba_cache_dtype mamba_ssm_cache_dtype
        mamba_cache_mode mamba_ssu_algorithm mamba_cache_philox_rounds replayssm_buffer_len
        gdn_prefill_backend kda_prefill_backend kda_decode_backend sparse_indexer_topk_backend
        engram_config diffusion_config""",
        """enable_mamba_shared_prefix_checkpoint enable_mamba_cache_stochastic_rounding
        use_replayssm enable_hc_sp kv_sharing_fast_prefill swa_bounded_replay""",
    ),
    NoEffect(
        "an adapter is applied whole, the tower's part too, in the model's dtype",
        "max_lora_cls_labels lora_dtype",
        """fully_sharded_loras enable_tower_connector_lora specialize_active_lora
        enable_mixed_moe_lora_format enable_moe_shared_loras""",
        "lora_target_modules",
    ),
    Refused(
        "an adapter is not picked by the kind of input",
        "default_mm_loras",
        remedy="Give the adapter as the model, or name it in --lora-modules and in each request.",
    ),
    Refused(
        "models only generate text, with no embeddings, classes or scores",
        "runner task convert pooler_config io_processor_plugin",
        harmless=("auto", "generate", "none"),
        remedy="Leave it out to generate, or use a server for pooling models.",
    ),
    Refused(
        "the config and the weights come from the model's own folder",
        "hf_config_path model_weights",
        remedy="Put them in one folder, or change the config with --hf-overrides.",
    ),
    Refused(
        "vLLM's model and worker classes do not load",
        "model_class_overrides worker_cls worker_extension_cls",
        harmless=("auto",),
        remedy="Add a family with `mmcore plugin new`.",
    ),
    # Images and prompts
    NoEffect(
        "no token of a video is pruned, and embeddings are not taken as input",
        "video_pruning_rate video_pruning_method",
        "enable_mm_embeds enable_prompt_embeds",
    ),
    NoEffect(
        "the cache of images sizes itself",
        """mm_processor_cache_gb mm_processor_cache_type mm_hasher_algorithm
        mm_shm_cache_max_object_size_mb ec_manager_config""",
        "disable_mm_preprocessor_cache",
    ),
    NoEffect(
        "images are prepared on the CPU, by a pool that sizes itself",
        "mm_processor_device mm_tensor_ipc mm_ipc_gpu_memory_gb renderer_num_workers",
        "mm_device_do_normalize enable_shm_tensor_arena",
    ),
    NoEffect(
        "the ranks always share out the images to encode",
        "mm_encoder_tp_mode",
        "enable_multimodal_encoder_data_parallel",
    ),
    NoEffect("the memory that images need is always measured", switches="skip_mm_profiling"),
    NoEffect(
        "the template's format is detected, and images stay where the message has them",
        "chat_template_content_format",
        "interleave_mm_strings",
    ),
    NoEffect(
        "a request may always set image options, and never a chat template",
        switches="trust_request_mm_kwargs trust_request_chat_template",
    ),
    # Answers
    NoEffect(
        "tool calls and thoughts are always read, wherever the model has a format for them",
        """tool_call_parser tool_parser_plugin tool_strict_level reasoning_parser_plugin
        reasoning_config anthropic_disabled_thinking_effort""",
        "enable_auto_tool_choice enable_reasoning",
    ),
    NoEffect(
        "tools are always left out of the prompt when tool_choice is none",
        switches="exclude_tools_when_tool_choice_none",
    ),
    NoEffect("tools that a server hosts go unused", "tool_server"),
    NoEffect(
        "structured output has one back end, and takes its options from each request",
        "structured_outputs_config guided_decoding_backend",
        "guided_decoding_disable_any_whitespace guided_decoding_disable_fallback",
    ),
    NoEffect("drafts are counted for the whole engine", "per_request_spec_decode_metrics"),
    NoEffect("the scheduler makes room for drafts itself", "num_lookahead_slots"),
    NoEffect(
        "there is one sampler",
        switches="use_fp64_gumbel enable_batch_sharded_sampling enable_trace_replay",
    ),
    Refused(_NO_PROCESSORS, lists="logits_processors", remedy=_USE_PENALTIES),
    Refused(
        "logprobs are the model's own, before penalties and temperature",
        "logprobs_mode",
        "return_sampling_mask",
        harmless=("raw_logprobs",),
        remedy="Leave it out to get those.",
    ),
    Refused(
        "answers are not watermarked",
        "watermark_config",
        remedy="Leave it out to serve them unmarked.",
    ),
    # Speed and memory
    NoEffect("prefill is always chunked", switches="enable_chunked_prefill"),
    NoEffect(
        "the scheduler paces itself, within --max-num-seqs and --max-num-batched-tokens",
        """max_num_scheduled_tokens max_num_active_seqs long_prefill_token_threshold watermark
        prefill_schedule_interval scheduler_cls stream_interval performance_mode
        num_scheduler_steps max_num_partial_prefills max_long_partial_prefills
        scheduler_delay_factor preemption_mode""",
        """async_scheduling long_prefill_token_threshold_adaptive disable_chunked_mm_input
        scheduler_reserve_full_isl disable_async_output_proc multi_step_stream_outputs""",
    ),
    NoEffect(
        "graphs are captured and kernels chosen at start-up; see --enforce-eager and "
        "--attention-backend",
        """compilation_config optimization_level max_cudagraph_capture_size max_seq_len_to_capture
        attention_config kernel_config ir_op_priority linear_backend mm_encoder_attn_backend
        additional_config""",
        "enable_flashinfer_autotune disable_cascade_attn",
        "cudagraph_capture_sizes cuda_graph_sizes",
    ),
    NoEffect(
        "the KV cache has the model's dtype",
        "kv_cache_dtype",
        "calculate_kv_scales",
        "kv_cache_dtype_skip_layers",
    ),
    NoEffect(
        "the KV cache chooses its own blocks, windows and hashes",
        "block_size prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit",
        "disable_hybrid_kv_cache_manager disable_sliding_window use_v2_block_manager",
    ),
    NoEffect(
        "caches stay on their device, and what they drop is computed again",
        """swap_space kv_offloading_size kv_offloading_backend kv_transfer_config kv_events_config
        ec_transfer_config""",
    ),
    NoEffect(
        "weights stay on their device; --quantization int8 and --tensor-parallel-size make room",
        """cpu_offload_gb offload_backend offload_group_size offload_num_in_group
        offload_prefetch_step weight_transfer_config""",
        """enable_sleep_mode sleep_mode_offload_cudagraph enable_cumem_allocator
        enable_nccl_comm_suspend""",
        "cpu_offload_params offload_params sleep_preserve_parameter_names",
    ),
    # Several devices
    NoEffect(
        "a model is spread over devices only by --tensor-parallel-size",
        """pipeline_parallel_size prefill_context_parallel_size decode_context_parallel_size
        dcp_comm_backend dcp_kv_cache_interleave_size cp_kv_cache_interleave_size""",
        "dcp_q_replicate",
    ),
    NoEffect("there is no custom all-reduce", switches="disable_custom_all_reduce"),
    NoEffect(
        "one frontend starts the replicas, which never wait for each other",
        """api_server_count master_addr master_port data_parallel_address data_parallel_rpc_port
        data_parallel_size_local data_parallel_backend data_parallel_supervisor_port ubatch_size
        dp_sync_interval dbo_decode_token_threshold dbo_prefill_token_threshold
        dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s
        dp_supervisor_probe_failure_threshold""",
        "enable_dbo disable_nccl_for_dp_synchronization disable_frontend_multiprocessing",
    ),
    NoEffect(
        "an engine that dies, or stalls for --step-timeout, is always restarted",
        "fault_tolerance_config distributed_timeout_seconds cpu_distributed_timeout_seconds",
        "enable_fault_tolerance",
    ),
    NoEffect(
        "processes run wherever numactl or taskset puts the command",
        switches="numa_bind",
        lists="numa_bind_nodes numa_bind_cpus",
    ),
    Refused(
        "devices are chosen through the environment",
        "device_ids",
        remedy="Set CUDA_VISIBLE_DEVICES instead.",
    ),
    Refused(
        "a server is not joined from one command on each machine",
        "nnodes",
        harmless=(1,),
        remedy="Run one command, with --distributed-executor-backend ray.",
    ),
    Refused(
        "a command starts a whole server, never one part of another",
        "node_rank data_parallel_rank data_parallel_start_rank",
        """headless mm_encoder_only tokens_only data_parallel_hybrid_lb data_parallel_external_lb
        data_parallel_multi_port_external_lb""",
        remedy="Run one command with --distributed-executor-backend ray, or whole servers behind "
        "a load balancer.",
    ),
    # The server
    NoEffect("cached tokens are always reported", switches="enable_prompt_tokens_details"),
    NoEffect("every response has a request id", switches="enable_request_id_headers"),
    NoEffect(
        "a stream reports usage when its stream_options ask for it",
        switches="enable_force_include_usage",
    ),
    NoEffect(
        "responses have no fingerprint, timings or keep-alive comments",
        "fingerprint_mode fingerprint_value sse_keep_alive_interval",
        "enable_per_request_metrics",
    ),
    NoEffect(
        "the routes are always the same",
        "cohere_format",
        """enable_server_load_tracking enable_tokenizer_info_endpoint enable_scale_out
        disable_fastapi_docs enable_offline_docs cohere_is_reasoning_model
        enable_flash_late_interaction""",
    ),
    NoEffect(
        "--allowed-origins alone says which pages may call the server",
        "allowed_methods allowed_headers",
        "allow_credentials",
    ),
    NoEffect(
        "the limits on requests are --max-queue-length and --max-body-bytes",
        """max_num_queued_reqs max_num_queued_tokens h11_max_incomplete_event_size
        h11_max_header_count""",
    ),
    NoEffect("open requests get --drain-timeout to finish", "shutdown_timeout"),
    Refused(
        "the server speaks only HTTP over TCP",
        "uds grpc_port",
        "grpc",
        remedy="Use --host and --port.",
    ),
    Refused(
        "middleware is not loaded",
        "middleware",
        remedy="Put it in a proxy; --api-key checks keys.",
    ),
    Refused(
        "answers have the role assistant",
        "response_role",
        harmless=("assistant",),
        remedy="Rename it in the client.",
    ),
    Refused(
        "each request chooses how tokens are written",
        switches="return_tokens_as_token_ids",
        remedy="Send return_tokens_as_token_ids with the request.",
    ),
    # Logs and metrics
    NoEffect("each request is logged, unless that is disabled", switches="enable_log_requests"),
    NoEffect(
        "prompts and answers are never logged",
        "max_log_len",
        "enable_log_outputs enable_log_deltas",
    ),
    NoEffect(
        "MMCORE_LOG_LEVEL says how much is logged",
        "log_level logging_config log_config_file jit_monitor_mode",
        """disable_log_stats aggregate_engine_logging enable_logging_iteration_details
        log_error_stack jit_monitor_verbose""",
    ),
    NoEffect(
        "/metrics is always the same, and there are no traces or profiles",
        """show_hidden_metrics_for_version custom_histogram_buckets kv_cache_metrics_sample
        otlp_traces_endpoint profiler_config""",
        """kv_cache_metrics cudagraph_metrics enable_mfu_metrics enable_mm_processor_stats
        enable_layerwise_nvtx_tracing ray_workers_use_nsight""",
        "collect_detailed_traces",
    ),
    NoEffect(
        "of vLLM's variables, only VLLM_API_KEY is read", switches="fail_on_environ_validation"
    ),
    renamed={
        "device_memory_utilization": "gpu_memory_utilization",
        "speculative_model": "spec_model",
        "num_speculative_tokens": "spec_tokens",
    },
)

SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "data_parallel_size": "-dp",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
    "decode_context_parallel_size": "-dcp",
    "enable_expert_parallel": "-ep",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_multi_port_external_lb": "-dpm",
    "api_server_count": "-asc",
    "nnodes": "-n",
    "node_rank": "-r",
    "quantization": "-q",
    "speculative_config": "-sc",
    "diffusion_config": "-dc",
    "compilation_config": "-cc",
    "attention_config": "-ac",
    "optimization_level": "-O",
}

# Values of honoured settings that change only speed or memory, as patterns. The default is used.
IDLE_VALUES = {
    "quantization": NoEffect(
        "only int8 and int4 quantise weights as they load, so an original keeps its type",
        "fp8* ptpc_fp8 mxfp8 online bitsandbytes torchao experts_int8 int8_per_channel_weight_only",
    ),
    "attention_backend": NoEffect(
        "of the back ends there are only flash, triton and torch, so the best of those is used",
        """*flashinfer* *_diffkv triton_flash flex_attention xformers rocm_* cpu hpc tree b12x *mla*
        *_msa *_sparse turboquant ultraquant""",
    ),
    "load_format": NoEffect(
        "weights are mapped from their files",
        "fastsafetensors instanttensor runai_streamer npcache bitsandbytes",
    ),
}

SAMPLING = Table(
    """
    n temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty
    repetition_detection stop stop_token_ids ignore_eos max_tokens min_tokens logprobs
    prompt_logprobs detokenize skip_special_tokens include_stop_str_in_output logit_bias
    allowed_token_ids output_kind structured_outputs thinking_token_budget
    """,
    NoEffect(
        "the engine chooses how it caches, copies and sends results",
        "skip_reading_prefix_cache skip_clone stream_interval output_text_buffer_length",
    ),
    NoEffect("no space is put between special tokens", "spaces_between_special_tokens"),
    NoEffect(
        "there is no watermark, expert or logits processor to read it",
        "watermarking routed_experts_prompt_start extra_args",
    ),
    Refused(_NO_PROCESSORS, "logits_processors", remedy=_USE_PENALTIES),
    Refused("words cannot be banned", "bad_words", remedy="Ban their tokens with logit_bias."),
    Refused(
        "logprobs come as a dict for each token, of the likeliest alternatives",
        "flat_logprobs logprob_token_ids prompt_logprob_token_ids prompt_logprob_start",
        remedy="Use logprobs or prompt_logprobs, and a larger max_logprobs if need be.",
    ),
    Refused(
        "an answer cannot be replayed",
        "trace_decode_token_ids",
        remedy="Append its tokens to the prompt, and ask for prompt_logprobs.",
    ),
    Refused(
        "every sampled answer is returned",
        "best_of",
        harmless=(1,),
        remedy="Ask for n answers with logprobs=0, and compare their cumulative_logprob.",
    ),
    Refused("only the server cuts prompts", "truncate_prompt_tokens", remedy="Shorten the prompt."),
    renamed={"guided_decoding": "structured_outputs"},
)

STRUCTURED_OUTPUTS = Table(
    "json regex choice grammar json_object disable_any_whitespace disable_additional_properties",
    NoEffect("structured output has one back end", "backend disable_fallback"),
    NoEffect("disable_any_whitespace alone sets the spacing of JSON", "whitespace_pattern"),
    Refused(
        "structural tags are not compiled",
        "structural_tag",
        remedy="Give a grammar, or tools with a tool_choice.",
    ),
)

# Of LLM.generate and chat, LLMEngine.add_request, AsyncLLMEngine.generate and from_engine_args.
CALLS = Table(
    """
    prompts prompt messages sampling_params params request_id engine_args priority use_tqdm
    chat_template add_generation_prompt continue_final_message tools chat_template_kwargs
    mm_processor_kwargs lora_request
    """,
    NoEffect("the template's format is detected", "chat_template_content_format"),
    NoEffect(
        "the engine times and places its requests itself",
        "arrival_time trace_headers data_parallel_rank session_id kv_hints prompt_text",
    ),
    NoEffect(
        "the family's plugin says how thoughts are written",
        "reasoning_ended reasoning_parser_kwargs",
    ),
    NoEffect(
        "the engine starts its own processes, and reports to nobody",
        "usage_context stat_loggers start_engine_loop enable_multiprocessing",
    ),
    Refused(
        "a prompt is tokenized whole, in one way",
        "tokenization_kwargs prompt_token_ids",
        remedy="Tokenize it with get_tokenizer(), and give the ids as the prompt.",
    ),
)

ABORTS = Table("request_id", renamed={"request_ids": "request_id"})
