"""What becomes of each flag of `vllm serve` that is not one of Baton's settings, in vLLM 0.36 and earlier.

A flag that cannot change an answer, a route or who may call it is accepted. Any other is refused, unless its value asks
for what Baton does anyway.
"""

from dataclasses import dataclass

SHORT_FLAGS = {
    "-tp": "tensor_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-pp": "pipeline_parallel_size",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-n": "nnodes",
    "-r": "node_rank",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpl": "data_parallel_size_local",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-dc": "diffusion_config",
    "-O": "optimization_level",
}


@dataclass(frozen=True)
class Flag:
    reason: str
    """Why it changes nothing, or else why it is refused and what to do."""
    is_switch: bool = False
    """Whether it takes no value."""
    is_list: bool = False
    harmless: tuple[str, ...] | None = None
    """The values that are accepted, in lower case. None for all."""


def _accepted(reason: str, switches: str = "", options: str = "", lists: str = "") -> dict[str, Flag]:
    flags = dict.fromkeys(switches.split(), Flag(reason, is_switch=True))
    flags |= dict.fromkeys(options.split(), Flag(reason))
    return flags | dict.fromkeys(lists.split(), Flag(reason, is_list=True))


def _refused(reason: str, switches: str = "", options: str = "", lists: str = "") -> dict[str, Flag]:
    """A switch is accepted when it is off, and an option with one of the values after its name, as in `a=1|2`."""
    flags = dict.fromkeys(switches.split(), Flag(reason, is_switch=True, harmless=("false",)))
    for names, is_list in ((options, False), (lists, True)):
        for entry in names.split():
            name, _, values = entry.partition("=")
            flags[name] = Flag(reason, is_list=is_list, harmless=tuple(filter(None, values.split("|"))))
    return flags


_ACCEPTED = (
    _accepted("Baton never runs a model's code", "trust_remote_code", "code_revision"),
    _accepted("tool calls are always parsed", "enable_auto_tool_choice"),
    _accepted("reasoning is separated by default", "enable_reasoning"),
    _accepted("prefill is always chunked", "enable_chunked_prefill"),
    _accepted("trace_decode_token_ids needs no flag", "enable_trace_replay"),
    _accepted("replies always have these", "enable_prompt_tokens_details"),
    _accepted(
        "grammars are always enforced with llguidance",
        "guided_decoding_disable_fallback",
        "guided_decoding_backend",
    ),
    _accepted(
        "Baton has one set of kernels, and captures its own CUDA graphs",
        """disable_cascade_attn enable_flashinfer_autotune monokernel use_fp64_gumbel enable_batch_sharded_sampling
        enable_cumem_allocator allow_deprecated_quantization""",
        """attention_backend attention_config compilation_config optimization_level performance_mode kernel_config
        ir_op_priority moe_backend linear_backend sparse_indexer_topk_backend max_cudagraph_capture_size
        max_seq_len_to_capture max_context_len_to_capture jit_monitor_mode""",
        "cudagraph_capture_sizes cuda_graph_sizes",
    ),
    _accepted(
        "it tunes layers that Baton does not run",
        """enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint use_replayssm
        kv_sharing_fast_prefill enable_hc_sp""",
        """mamba_backend mamba_ssu_algorithm mamba_prefill_backend mamba_cache_philox_rounds mamba_cache_dtype
        mamba_ssm_cache_dtype mamba_cache_mode mamba_block_size replayssm_buffer_len gdn_prefill_backend
        kda_prefill_backend kda_decode_backend engram_config""",
    ),
    _accepted(
        "it tunes vLLM's scheduler, and Baton's goes by priority and age",
        """async_scheduling long_prefill_token_threshold_adaptive disable_chunked_mm_input scheduler_reserve_full_isl
        enable_prefill_hold multi_step_stream_outputs disable_async_output_proc""",
        """scheduling_policy async_scheduling_depth max_num_scheduled_tokens max_num_active_seqs
        max_num_inflight_kv_loads max_async_kv_loads_per_step long_prefill_token_threshold max_num_partial_prefills
        max_long_partial_prefills pp_microbatch_min_tokens watermark prefill_schedule_interval prefill_hold_ttft_weight
        prefill_hold_max_wait cache_aware_admission_window cache_aware_admission_threshold stream_interval
        num_scheduler_steps num_lookahead_slots scheduler_delay_factor preemption_mode""",
    ),
    _accepted(
        "it tunes vLLM's KV cache manager",
        """disable_hybrid_kv_cache_manager enable_extensible_kv_cache swa_bounded_replay use_v2_block_manager
        calculate_kv_scales""",
        "prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit",
    ),
    _accepted(
        "Baton starts its ranks with Ray, and connects them in one way",
        """disable_custom_all_reduce disable_nccl_for_dp_synchronization enable_dbo enable_eplb enable_ep_weight_filter
        enable_shm_tensor_arena dcp_q_replicate numa_bind worker_use_ray disable_frontend_multiprocessing""",
        """distributed_executor_backend data_parallel_backend all2all_backend all2all_timeout_seconds eplb_config
        expert_placement_strategy ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
        dp_sync_interval dcp_comm_backend dcp_kv_cache_interleave_size cp_kv_cache_interleave_size
        distributed_timeout_seconds cpu_distributed_timeout_seconds master_port data_parallel_rpc_port
        data_parallel_coordinator_startup_timeout_seconds""",
        "numa_bind_nodes numa_bind_cpus",
    ),
    _accepted(
        "requests always resume when a worker fails",
        "enable_fault_tolerance",
        "fault_tolerance_config watchdog_config",
    ),
    _accepted(
        "Baton downloads only the files that it reads, and maps them",
        "use_tqdm_on_load release_weight_page_cache shuffle_safetensors_files",
        """safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
        model_loader_extra_config pt_load_map_location max_parallel_loading_workers""",
        "ignore_patterns",
    ),
    _accepted(
        "Baton keeps adapters in one way, within --max-loras and --max-lora-rank",
        "fully_sharded_loras specialize_active_lora",
        "max_cpu_loras lora_split_k_reduction lora_extra_vocab_size max_expert_lora_rank max_lora_cls_labels",
    ),
    _accepted(
        "it tunes vLLM's image pipeline, and Baton's has only --image-cache-gib",
        "skip_mm_profiling disable_mm_preprocessor_cache interleave_mm_strings mm_device_do_normalize",
        """mm_processor_cache_gb mm_processor_cache_type mm_hasher_algorithm mm_shm_cache_max_object_size_mb
        mm_shm_cache_buffer_name mm_encoder_tp_mode mm_encoder_attn_backend mm_tensor_ipc mm_ipc_gpu_memory_gb
        mm_processor_device encoder_cache_size""",
    ),
    _accepted(
        "Baton's log has a fixed content, with no prompts",
        """enable_log_requests enable_log_outputs enable_log_deltas disable_log_stats
        log_error_stack aggregate_engine_logging enable_logging_iteration_details jit_monitor_verbose""",
        "max_log_len uvicorn_log_level log_level log_config_file logging_config disable_access_log_for_endpoints",
    ),
    _accepted(
        "/metrics and the traces have a fixed content",
        "enable_server_load_tracking kv_cache_metrics cudagraph_metrics enable_mfu_metrics",
        "show_hidden_metrics_for_version kv_cache_metrics_sample custom_histogram_buckets",
        "collect_detailed_traces",
    ),
    _accepted(
        "it tunes vLLM's HTTP server, and --ingress sets the number of Baton's",
        "enable_offline_docs enable_flash_late_interaction fail_on_environ_validation",
        """api_server_count renderer_num_workers tokenizer_pool_size h11_max_incomplete_event_size h11_max_header_count
        tokenizer_pool_type tokenizer_pool_extra_config endpoint_plugin_stop_timeout""",
    ),
)

_REFUSED = (
    _refused(
        "Baton has no pipeline or context parallelism. Use --tensor-parallel-size",
        options="pipeline_parallel_size=1 decode_context_parallel_size=1 prefill_context_parallel_size=1",
    ),
    _refused(
        "A cluster of several nodes starts from one Serve config, as docs/deploying.md shows",
        "headless data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb",
        """nnodes=1 node_rank=0 master_addr=127.0.0.1 data_parallel_rank data_parallel_start_rank
        data_parallel_size_local data_parallel_address data_parallel_supervisor_port headless_client_handshake_address
        dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold""",
    ),
    _refused("Use --scaling, or `baton scale`", "enable_elastic_ep", "elastic_ep_max_dp_size"),
    _refused("Choose the cards with $CUDA_VISIBLE_DEVICES", lists="device_ids"),
    _refused(
        "Disaggregation is built in. Use --prefill, --decode and --kv-transport, or for KV on a disk --disk-cache-dir",
        "tokens_only enable_scale_out mm_encoder_only",
        "kv_transfer_config kv_events_config ec_transfer_config ec_events_config ec_manager_config",
    ),
    _refused(
        "Use --swap-space, which is in GiB for each rank, or --disk-cache-dir",
        options="kv_offloading_size=0 kv_offloading_backend=native",
    ),
    _refused("Use --gpu-memory-utilization or --num-gpu-blocks-override", options="kv_cache_memory_bytes"),
    _refused("--kv-cache-dtype holds for every layer", lists="kv_cache_dtype_skip_layers"),
    _refused(
        "Baton keeps all weights on the device. Use --quantization or --tensor-parallel-size",
        options="""cpu_offload_gb=0 offload_backend=auto offload_group_size=0 offload_num_in_group=1
        offload_prefetch_step=1""",
        lists="cpu_offload_params offload_params",
    ),
    _refused("Use --quantization, or `baton quantize`", options="quantization_config quantization_param_path"),
    _refused(
        "Baton reads a checkpoint in transformers' format, with its tokenizer.json and chat template",
        options="tokenizer_mode=auto|hf config_format=auto|hf",
    ),
    _refused("Use --hf-overrides", options="hf_config_path"),
    _refused("Give the token as $HF_TOKEN, or log in with `hf auth login`", options="hf_token=true"),
    _refused("Sliding windows are always as in the model's config. Use --hf-overrides", "disable_sliding_window"),
    _refused(
        "Baton runs its own implementation of a model, and no other code. docs/models.md shows how to add a family",
        options="model_impl=auto|vllm model_class_overrides",
    ),
    _refused(
        "Baton loads none of vLLM's plug-ins or classes",
        options="""tool_parser_plugin reasoning_parser_plugin io_processor_plugin worker_cls=auto worker_extension_cls
        scheduler_cls logits_processor_pattern additional_config""",
        lists="logits_processors middleware",
    ),
    _refused(
        "The checkpoint's own files decide how it is pooled, as docs/embeddings.md says",
        options="pooler_config override_pooler_config",
    ),
    _refused(
        "A template is given each message as text, or as parts if the model sees and its template reads them",
        options="chat_template_content_format=auto|string",
    ),
    _refused("A request cannot bring a template. Use --chat-template", "trust_request_chat_template"),
    _refused("Use --chat-template and --default-chat-template-kwargs", options="chat_template_config"),
    _refused(
        "The template gets a request's options as they are sent. Use --default-chat-template-kwargs or --chat-template",
        "exclude_tools_when_tool_choice_none",
        "reasoning_effort_map anthropic_disabled_thinking_effort=auto",
    ),
    _refused("Use --reasoning-parser", options="reasoning_config"),
    _refused("Set `strict` on a tool, or `tool_choice`, in the request", options="tool_strict_level=auto"),
    _refused("Baton runs no tools itself", options="tool_server"),
    _refused("Replies always have the role assistant", options="response_role=assistant"),
    _refused("Set return_tokens_as_token_ids in the request", "return_tokens_as_token_ids"),
    _refused("Set stream_options.include_usage in the request", "enable_force_include_usage"),
    _refused("Set bad_words_token_ids in the request", lists="masked_token_ids"),
    _refused("A token has up to 20 alternatives", options="max_logprobs=20"),
    _refused(
        "A grammar follows the request's schema, with no options of the server's",
        "guided_decoding_disable_any_whitespace guided_decoding_disable_additional_properties",
    ),
    _refused(
        "Baton takes text, token ids and images, and no embeddings or tensors",
        "enable_prompt_embeds enable_mm_embeds",
        "mm_tensor_refs_config",
    ),
    _refused("Set prompt_token_ids in the request, which needs no flag", "enable_prompt_token_ids"),
    _refused(
        "Images are prepared as the checkpoint says, within --max-image-pixels, and there is no video or audio",
        "trust_request_mm_kwargs mm_encoder_fp8_scale_save_every_wrap",
        """mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method mm_encoder_attn_dtype
        mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin""",
    ),
    _refused(
        "Requests cannot read the server's files. Send data URLs, or use --allowed-media-domains",
        options="allowed_local_media_path",
    ),
    _refused(
        "An adapter applies whole, in the model's type, to the modules that docs/lora.md lists",
        """enable_tower_connector_lora enable_lora_embedding_modules enable_mixed_moe_lora_format
        enable_moe_shared_loras enable_lora_bias enable_prompt_adapter""",
        "lora_dtype=auto default_mm_loras",
        "lora_target_modules long_lora_scaling_factors prompt_adapters",
    ),
    _refused(
        "Sleep and updates of the weights work in one way, as docs/rl.md says",
        "sleep_mode_offload_cudagraph enable_nccl_comm_suspend checkpoint_prepare_on_startup",
        "sleep_mode_backend=cumem weight_transfer_config model_share_config",
        "sleep_preserve_parameter_names",
    ),
    _refused(
        "Baton serves HTTP on --host and --port, or HTTPS with --ssl-certfile. For more, put a proxy in front of it",
        "enable_ssl_refresh grpc",
        "ssl_ca_certs ssl_cert_reqs=0 ssl_ciphers root_path uds grpc_port",
    ),
    _refused(
        "Pages that --allowed-origins names may use every route and header, and send no cookies",
        "allow_credentials",
        lists="allowed_methods=* allowed_headers=*",
    ),
    _refused("/openapi.json is always served", "disable_fastapi_docs"),
    _refused("Use --max-concurrency and --max-waiting-time", options="max_num_queued_tokens"),
    _refused(
        "system_fingerprint always stands for the model's weights and numerics",
        options="fingerprint_mode fingerprint_value",
    ),
    _refused(
        "Baton has nothing of the kind",
        """return_sampling_mask enable_per_request_metrics enable_tokenizer_info_endpoint
        enable_request_id_headers enable_layerwise_nvtx_tracing ray_workers_use_nsight cohere_is_reasoning_model""",
        """watermark_config diffusion_config aux_output_config profiler_config per_request_spec_decode_metrics=none
        sse_keep_alive_interval=0 max_tokenize_tokens cohere_format""",
    ),
)

FLAGS = {name: flag for group in (*_ACCEPTED, *_REFUSED) for name, flag in group.items()}
