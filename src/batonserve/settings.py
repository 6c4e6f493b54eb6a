"""Every setting, once. A field is a flag of `baton serve`, a key of its YAML file and an argument of `LLM`."""

import logging
import os
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from batonserve import setting_values
from batonserve.errors import BatonError
from batonserve.given_settings import Names, as_flag
from batonserve.parser_names import ReasoningParserName, ToolCallParserName
from batonserve.sampling_params import LogprobsMode
from batonserve.scaling import Deployment, Scaling, flatten
from batonserve.vllm_counterparts import VALUE_ALIASES

_CHOICES = (
    *("dtype", "device", "backend", "load_format", "checkpoint_layout", "kv_transport", "runner"),
    *("tool_call_parser", "reasoning_parser", "kv_cache_dtype", "quantization", "logprobs_mode"),
)
_LOCAL_PATHS = "download_dir", "disk_cache_dir", "api_keys_file", "log_dir", "ssl_certfile", "ssl_keyfile"
_PATHS = "model", "tokenizer", "generation_config", *_LOCAL_PATHS
JSON_OBJECTS = ("hf_overrides", "override_generation_config", "default_chat_template_kwargs")
GENERATION_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("max_new_tokens", "skip_special_tokens"),
)
"""The sampling defaults of a generation_config.json, which vLLM reads too."""
LISTS = ("served_model_name", "lora_modules", "allowed_origins", "allowed_media_domains", "api_key")
"""The settings whose flags take several words."""
Quantization = Literal[
    "wint8", "wint4", "block_wise_fp8", "w8a8", "w4a8", "wint2", "mxfp4",
    "awq", "gptq", "moe_wna16", "fbgemm_fp8", "compressed_tensors", "modelopt", "modelopt_fp4", "gguf",
]  # fmt: skip
"""Baton's own formats, and then those that only a checkpoint can be in."""
Name = Annotated[str, Field(min_length=1)]
Origin = Annotated[str, Field(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[^/\s]+)$")]
ANY_MODEL = (None, "", "default", "null")
"""What a request may call the model that is served. FastDeploy's examples send "null"."""
MAX_ADAPTERS = 256
ADAPTER_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.:/-]{0,127}$"
AdapterName = Annotated[str, Field(pattern=ADAPTER_NAME)]
Host = Annotated[str, Field(pattern=r"^([a-z0-9.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?$")]
_log = logging.getLogger(__name__)


class EarlyStop(BaseModel):
    """An answer ends once this many tokens in a row each had a probability above the threshold."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    enable_early_stop: bool = False
    strategy: Literal["repetition"] = "repetition"
    window_size: int = Field(default=3000, ge=1)
    threshold: float = Field(default=0.99, gt=0, lt=1)


class Speculative(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    method: Literal["ngram", "draft", "mtp", "eagle3"]
    num_speculative_tokens: int = Field(default=4, ge=1, le=32)
    model: str | None = Field(default=None, min_length=1)
    revision: str | None = Field(default=None, min_length=1)
    draft_tensor_parallel_size: int | None = Field(default=None, ge=1)
    """As vLLM's commands have it. It changes nothing: a head is cut as the model is, and a draft model is whole."""
    prompt_lookup_min: int = Field(default=2, ge=1, le=32)
    prompt_lookup_max: int = Field(default=8, ge=1, le=32)
    adaptive: bool = True
    rejection_sample_method: Literal["standard", "synthetic"] = "standard"
    synthetic_acceptance_length: int | None = Field(default=None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _method_by_model(cls, fields: object) -> object:
        if not (isinstance(fields, dict) and fields.get("model")):
            return fields
        name = str(fields["model"]).rstrip("/").rpartition("/")[2]
        return {"method": "eagle3" if "eagle3" in name.lower() else "draft"} | fields

    @field_validator("method", mode="before")
    @classmethod
    def _any_spelling(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        method = value.strip().lower().removesuffix("_model")
        return "mtp" if method.endswith("_mtp") else method

    @model_validator(mode="after")
    def _sound(self) -> "Speculative":
        if self.method in ("draft", "ngram") and (self.method == "draft") != bool(self.model):
            raise ValueError('The method "draft" needs a "model", and "ngram" takes none')
        if self.revision and not self.model:
            raise ValueError('A "revision" needs a "model"')
        if (self.rejection_sample_method == "synthetic") != bool(self.synthetic_acceptance_length):
            raise ValueError('The rejection_sample_method "synthetic" and synthetic_acceptance_length go together')
        if (self.synthetic_acceptance_length or 0) > self.num_speculative_tokens + 1:
            raise ValueError("synthetic_acceptance_length is more than num_speculative_tokens + 1")
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is more than prompt_lookup_max")
        return self


class EngineSettings(BaseModel):
    """What one engine needs, with or without a cluster around it."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    # The model
    model: str = Field(
        min_length=1, description="A hub name, a folder or a GGUF file. With dummy weights, also a shape."
    )
    revision: str | None = Field(
        None, min_length=1, description="A hub model's branch, tag or commit. Default: its main branch at the start."
    )
    served_model_name: tuple[Name, ...] | None = Field(
        None, description="The model's names in the API, of which replies have the first. Default: MODEL."
    )
    download_dir: str | None = Field(None, min_length=1, description="Where hub models are kept. Default: its cache.")
    hf_overrides: dict[str, Any] | None = Field(None, description="JSON with keys that replace those of config.json.")
    load_format: Literal["auto", "dummy"] = Field("auto", description="'dummy' draws seeded random weights.")
    checkpoint_layout: Literal["auto", "torch", "paddle", "paddleformers"] = Field(
        "auto", description="How the checkpoint stores its matrices, where that cannot be told from the files."
    )
    runner: Literal["auto", "generate", "pooling"] = Field(
        "auto", description="'pooling' serves embeddings or scores. 'auto' does if the checkpoint declares a pooling."
    )
    seed: int = Field(0, ge=0, description="The seed of dummy weights.")
    dtype: Literal["auto", "float32", "bfloat16", "float16", "half"] = Field(
        "auto", description="Of activations and the KV cache. 'auto' is float32 on the CPU and 16 bits on a GPU."
    )
    quantization: Quantization | None = Field(
        None, description="A format to quantise to while loading, or the checkpoint's. Default: as the checkpoint is."
    )
    kv_cache_dtype: Literal["auto", "fp8", "int8", "bfloat16", "float16"] = Field(
        "auto", description="'auto' is --dtype."
    )
    max_model_len: int | Literal["auto"] | None = Field(
        None, description="Prompt and answer, in tokens, as 4096, 32k (32,000) or 32K (32,768). Default: the model's."
    )

    # The engine
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="'auto' takes the GPUs if there are any.")
    backend: Literal["torch", "paddle"] = Field("torch", description="The tensor framework.")
    max_num_seqs: int = Field(256, ge=1, le=4096, description="Sequences that a worker runs at once.")
    max_num_batched_tokens: int | None = Field(
        None,
        ge=1,
        le=65536,
        description="Tokens in one step. Default: 256 on the CPU. On a GPU 2048, or up to 8192 for experts' prompts.",
    )
    block_size: int | None = Field(
        None, ge=1, le=1024, description="Tokens in a KV block. Default: 64 on a GPU, 16 on the CPU."
    )
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1, description="The share of a card that its workers may use.")
    cpu_cache_gib: float | None = Field(
        None, gt=0, description="A CPU worker's KV cache. Default: 2 GiB, or one full context if that is more."
    )
    num_gpu_blocks_override: int | None = Field(None, ge=1, description="A worker's KV blocks, on any device.")
    enable_prefix_caching: bool = Field(True, description="Reuse the KV of tokens seen before.")
    swap_space: float = Field(0, ge=0, description="GiB of host memory in which each rank keeps evicted prefixes.")
    disk_cache_dir: str | None = Field(
        None, min_length=1, description="A folder that keeps prefixes across restarts, and that workers may share."
    )
    disk_cache_gib: float = Field(64, gt=0, le=2**20, description="The most that all workers together keep there.")
    enable_sleep_mode: bool = Field(False, description="Let the engine sleep, which gives its GPU memory back.")
    enforce_eager: bool = Field(False, description="Do not capture CUDA graphs.")
    tensor_parallel_size: int = Field(1, ge=1, le=64, description="Ranks that share each worker's weights and KV.")
    enable_expert_parallel: bool = Field(False, description="Give each rank some experts whole, not a part of each.")
    enable_return_routed_experts: bool = Field(False, description="Keep each token's experts, for requests that ask.")
    cpu_threads: int | None = Field(None, ge=1, description="A CPU worker's threads. Default: every core.")
    speculative_config: Speculative | None = Field(
        None, description='JSON, such as {"method": "ngram", "num_speculative_tokens": 4}. Or draft, mtp, eagle3.'
    )
    enable_lora: bool = Field(False, description="Make room for LoRA adapters. --lora-modules implies it.")
    lora_modules: dict[AdapterName, str] | None = Field(
        None,
        max_length=MAX_ADAPTERS,
        description="Adapters to serve from the start, each as NAME=FOLDER. Or hub names.",
    )
    max_loras: int = Field(8, ge=1, le=64, description="Adapters that a worker runs at once. Others wait their turn.")
    max_lora_rank: int = Field(16, ge=1, le=256, description="The greatest rank of an adapter.")
    max_lora_tables: int | None = Field(
        None,
        ge=0,
        le=128,
        description="Adapters' whole embeddings and heads that a worker has room for. Default: for --lora-modules.",
    )
    image_cache_gib: float = Field(0.5, ge=0, description="Host memory in which a worker keeps encoded images.")

    @property
    def model_names(self) -> tuple[str, ...]:
        """What requests may call the model. Replies have the first."""
        return self.served_model_name or (self.model,)

    @property
    def adapts(self) -> bool:
        return self.enable_lora or bool(self.lora_modules)

    @field_validator("early_stop_config", "scaling", "speculative_config", mode="before", check_fields=False)
    @classmethod
    def _from_json(cls, value: object) -> object:
        return setting_values.read_json_text(value)

    @field_validator(*JSON_OBJECTS, mode="before", check_fields=False)
    @classmethod
    def _from_json_object(cls, value: object) -> object:
        return None if value is None else setting_values.read_json_object(value)

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _from_pairs(cls, value: object) -> object:
        return setting_values.read_adapters(value)

    @field_validator("served_model_name", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        names = value if isinstance(value, list | tuple) else [value]
        return tuple(dict.fromkeys(str(name) for name in names if name not in (None, ""))) or None

    @field_validator(*_PATHS, mode="before", check_fields=False)
    @classmethod
    def _from_path(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator(*_LOCAL_PATHS, check_fields=False)
    @classmethod
    def _whole_path(cls, folder: str | None) -> str | None:
        """Workers have other working directories."""
        return folder and os.path.abspath(os.path.expanduser(folder))

    @field_validator("max_num_batched_tokens", mode="before")
    @classmethod
    def _from_count(cls, value: object) -> object:
        return setting_values.read_count(value)

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _from_length(cls, value: object) -> object:
        return None if value is None else setting_values.read_length(value)

    @field_validator(*_CHOICES, mode="before", check_fields=False)
    @classmethod
    def _any_spelling(cls, value: object, info: ValidationInfo) -> object:
        if type(value).__module__ == "torch":  # vLLM's LLM takes torch.bfloat16
            value = str(value).removeprefix("torch.")
        if not isinstance(value, str):
            return value
        choice = value.strip().lower()
        has_underscores = info.field_name in ("quantization", "logprobs_mode")
        choice = choice.replace("-", "_") if has_underscores else choice.replace("_", "-")
        return VALUE_ALIASES.get(info.field_name or "", {}).get(choice, choice)

    @model_validator(mode="after")
    def _sound_disk_cache(self) -> "EngineSettings":
        if self.disk_cache_dir and not self.enable_prefix_caching:
            raise BatonError("--disk-cache-dir is a tier of the prefix cache, which --no-enable-prefix-caching ends.")
        if not self.disk_cache_dir and self.disk_cache_gib != EngineSettings.model_fields["disk_cache_gib"].default:
            raise BatonError("--disk-cache-gib needs --disk-cache-dir.")
        return self


class Settings(EngineSettings):
    # Requests
    tokenizer: str | None = Field(None, min_length=1, description="A hub name or a folder. Default: the model's.")
    tokenizer_revision: str | None = Field(None, min_length=1, description="A hub tokenizer's branch, tag or commit.")
    skip_tokenizer_init: bool = Field(False, description="Load no tokenizer. Prompts and answers are token ids.")
    chat_template: str | None = Field(None, description="A Jinja file, or its text. Default: the tokenizer's.")
    default_chat_template_kwargs: dict[str, Any] | None = Field(
        None, description='JSON, such as {"enable_thinking": false}. A request\'s own override it.'
    )
    generation_config: str = Field(
        "auto",
        min_length=1,
        description="Whose generation_config.json has the sampling defaults: the model's (auto), a folder's, or none.",
    )
    override_generation_config: dict[str, Any] | None = Field(
        None, description='JSON with sampling defaults that come before those, such as {"temperature": 0.6}.'
    )
    logprobs_mode: LogprobsMode = Field(
        "raw_logprobs", description="What logprobs hold. 'processed' is after penalties, temperature and filters."
    )
    tool_call_parser: ToolCallParserName = Field(
        "auto", description="How the model writes tool calls. 'auto' tells from its chat template."
    )
    reasoning_parser: ReasoningParserName | None = Field(
        None, description="How the model marks its reasoning. Default: as its chat template shows."
    )
    enable_responses_store: bool = Field(
        False, description="Keep the conversations of /v1/responses in the registry, for previous_response_id."
    )
    responses_store_mib: float = Field(256, gt=0, le=2**16, description="Past this size, the oldest responses go.")
    responses_store_seconds: float = Field(86400, ge=1, le=2**25, description="How long a stored response is kept.")
    event_ids: bool = Field(True, description="Give each event of a stream the id from which it can be continued.")
    enable_early_stop: bool = Field(False, description="End answers that have fallen into a loop.")
    early_stop_config: EarlyStop | None = Field(None, description="JSON with window_size (3000) and threshold (0.99).")
    max_images: int = Field(8, ge=0, le=256, description="Images in one request. 0 loads no image encoder.")
    max_image_bytes: int = Field(5 * 2**20, ge=1, le=2**25, description="The size of an image's file.")
    max_image_pixels: int = Field(2**24, ge=1, le=2**26, description="An image's width times its height.")
    allowed_media_domains: tuple[Host, ...] | None = Field(
        None, description="Hosts from which images may be fetched. Default: none."
    )

    # The cluster
    host: str = Field("127.0.0.1", description="The address that HTTP listens on.")
    port: int = Field(8000, ge=1, le=65535, description="The port that HTTP listens on.")
    ssl_certfile: str | None = Field(None, min_length=1, description="A PEM certificate chain, to serve HTTPS.")
    ssl_keyfile: str | None = Field(None, min_length=1, description="Its private key, if that file does not have it.")
    prefill: int | None = Field(
        None,
        ge=0,
        le=1024,
        description="Prefill workers. 0 is undivided serving. Default: 1, or 0 if no GPU is left for it.",
    )
    decode: int = Field(1, ge=1, le=1024, description="Decode workers.")
    prefill_tensor_parallel_size: int | None = Field(
        None, ge=1, le=64, description="For the workers that start as prefill. Default: --tensor-parallel-size."
    )
    data_parallel_size: int = Field(1, ge=1, le=64, description="Ranks with requests of their own, that share experts.")
    ingress: int = Field(1, ge=1, le=1024, description="Ingress replicas.")
    scaling: dict[str, Any] | None = Field(
        None, description='Live settings as JSON, such as {"decode": {"max_replicas": 4}}. Default: fixed pools.'
    )
    redis: str | None = Field(
        None,
        pattern=r"^(rediss?(\+sentinel)?|unix)://",
        description="The registry's URL. Default: $BATON_REDIS, a private one or memory.",
    )
    scheduler_topic: str | None = Field(
        None, pattern=r"^[\w.-]{1,64}$", description="Names this cluster's keys in Redis. Default: new at each start."
    )
    scheduler_ttl: float = Field(10, ge=3, le=86400, description="Seconds of silence after which Redis drops a worker.")
    scheduler_min_load_score: float = Field(
        500, ge=0, description="Waiting requests move to an idle worker from one with more milliseconds of work ahead."
    )
    kv_transport: Literal["auto", "cuda-ipc", "shm", "rdma", "tcp"] = Field(
        "auto", description="How KV moves. 'auto' takes the best that works for each pair of workers."
    )
    kv_max_rate: float | None = Field(
        None, ge=1e-6, description="GB/s of KV that a worker may read. Default: no limit."
    )
    kv_encryption: bool = Field(True, description="Encrypt the KV that moves over TCP.")
    rdma_device: str | None = Field(None, description="NAME or NAME:PORT. Default: the first active port.")
    rdma_gid_index: int | None = Field(None, ge=0, le=255, description="Default: RoCE v2's, for the node's address.")
    rdma_direct: bool = Field(True, description="Let the NIC reach the KV cache itself, if the driver allows.")
    min_remote_prefill_tokens: int | None = Field(
        None, ge=0, description="Prompts with fewer uncached tokens skip the prefill pool. Default: one block."
    )
    kv_lease_seconds: float = Field(30, gt=0, description="How long a prefill worker keeps KV for its reader.")
    handoff_timeout_seconds: float = Field(
        60, gt=0, description="How long a decode worker waits for an answer from a prefill worker before it recomputes."
    )
    worker_timeout_seconds: float = Field(
        5,
        ge=1,
        le=3600,
        description="A worker that is silent for so long is frozen, and its requests resume elsewhere.",
    )
    drain_timeout_seconds: float = Field(
        30, ge=0, le=86400, description="How long a draining worker keeps the requests that could not be moved."
    )
    audit_share: float = Field(
        0.01, ge=0, le=1, description="The share of the work that may go to computing answers again, as a check."
    )
    max_concurrency: int = Field(4096, ge=1, description="Requests that one ingress holds at once. More get 429.")
    max_waiting_time: float | None = Field(
        None,
        gt=0,
        description="Seconds that a request waits for its first token, or for a worker. Default: no limit; 300.",
    )
    api_key: tuple[Annotated[SecretStr, Field(min_length=1)], ...] | None = Field(
        None,
        min_length=1,
        max_length=64,
        description="Bearer tokens, of which a request needs one. Default: $BATON_API_KEY, else none.",
    )
    api_keys_file: str | None = Field(
        None, min_length=1, description="A YAML file of API keys with names, weights and limits. Edits apply at once."
    )
    admin_key: SecretStr | None = Field(
        None,
        min_length=16,
        description="The token that changes the cluster. Default: $BATON_ADMIN_KEY, else a new one.",
    )
    cluster_secret: SecretStr | None = Field(
        None, min_length=16, description="What workers and ingresses prove. Default: $BATON_CLUSTER_SECRET, else new."
    )
    allowed_origins: tuple[Origin, ...] | None = Field(
        None, description="Origins whose pages may call the API, or '*'."
    )
    disable_uvicorn_access_log: bool = Field(False, description="Log no line for each HTTP request.")
    log_dir: str | None = Field(
        None, min_length=1, description="A folder for each process's log. Default: one in $XDG_STATE_HOME/baton."
    )
    request_log: str | None = Field(None, min_length=1, description="A file that gets each answer's sizes and times.")
    otlp_traces_endpoint: str | None = Field(
        None, pattern=r"^https?://\S+$", description="Where spans go, such as http://localhost:4318/v1/traces."
    )

    @field_validator("allowed_origins", "allowed_media_domains", mode="before")
    @classmethod
    def _from_list(cls, value: object) -> object:
        value = setting_values.read_list(value)
        return [str(origin).lower().rstrip("/") for origin in value] if isinstance(value, list | tuple) else value

    @field_validator("redis", mode="before")
    @classmethod
    def _no_redis_cluster(cls, value: object) -> object:
        if "cluster" in str(value).partition("://")[0]:
            raise ValueError("Redis Cluster is not supported. Use a single Redis, with Sentinel for failover")
        return value

    @field_validator("chat_template", mode="before")
    @classmethod
    def _from_file(cls, value: object) -> object:
        return setting_values.read_chat_template(value)

    @field_validator("generation_config")
    @classmethod
    def _keyword_or_folder(cls, value: str) -> str:
        return {"auto": "auto", "none": "none", "vllm": "none"}.get(value.strip().lower(), value)

    @field_validator("override_generation_config")
    @classmethod
    def _known_keys(cls, config: dict[str, Any] | None) -> dict[str, Any] | None:
        if unknown := [key for key in config or () if key not in GENERATION_KEYS]:
            raise ValueError(f"It has {', '.join(unknown)}, and takes only {', '.join(GENERATION_KEYS)}")
        return config

    @field_validator("api_key", mode="before")
    @classmethod
    def _one_key_or_several(cls, value: object) -> object:
        return value if isinstance(value, list | tuple | None) else [value]

    @model_validator(mode="after")
    def _distinct_keys(self) -> "Settings":
        keys = [key for key in (*(self.api_key or ()), self.admin_key, self.cluster_secret) if key]
        if len(set(keys)) < len(keys):
            raise BatonError("The API keys, the admin key and the cluster's secret must differ.")
        return self

    @model_validator(mode="after")
    def _sound_without_tokenizer(self) -> "Settings":
        for name in ("chat_template", "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser"):
            if self.skip_tokenizer_init and getattr(self, name) != Settings.model_fields[name].default:
                raise BatonError(f"{as_flag(name)} is for chats, and --skip-tokenizer-init serves none.")
        return self

    @model_validator(mode="after")
    def _sound_tls(self) -> "Settings":
        if self.ssl_keyfile and not self.ssl_certfile:
            raise BatonError("--ssl-keyfile needs --ssl-certfile.")
        return self

    @model_validator(mode="after")
    def _sound_scaling(self) -> "Settings":
        self.live()
        return self

    @model_validator(mode="after")
    def _sound_parallelism(self) -> "Settings":
        if self.data_parallel_size > 1 and not self.enable_expert_parallel:
            raise BatonError("--data-parallel-size needs --enable-expert-parallel. For plain replicas, raise --decode.")
        if self.data_parallel_size > 1 and max(self.tensor_parallel_size, self.prefill_tensor_parallel_size or 1) > 1:
            raise BatonError("Attention is either data-parallel or tensor-parallel. Set only one of the sizes.")
        return self

    def ranks(self, home: Deployment) -> int:
        """In each of a deployment's parallel groups."""
        own = self.prefill_tensor_parallel_size if home == "prefill" else None
        return (own or self.tensor_parallel_size) * self.data_parallel_size

    def live(self, changes: object = None) -> Scaling:
        """The live settings that a cluster starts with."""
        return Scaling.around(self._counts, flatten(self.scaling or {}) | flatten(changes or {}))

    @property
    def replicas(self) -> dict[Deployment, int]:
        """Those that a cluster starts with."""
        return self.live().within(self._counts)

    @property
    def _counts(self) -> dict[Deployment, int]:
        return {"prefill": 1 if self.prefill is None else self.prefill, "decode": self.decode, "ingress": self.ingress}

    @property
    def secret(self) -> bytes:
        if not self.cluster_secret:
            raise BatonError("A member of a cluster needs the setting cluster_secret.")
        return self.cluster_secret.get_secret_value().encode()

    @property
    def audited_share(self) -> float:
        """Under synthetic acceptance, answers are not the model's."""
        is_synthetic = self.speculative_config and self.speculative_config.synthetic_acceptance_length
        return 0.0 if is_synthetic else self.audit_share

    @property
    def early_stop(self) -> EarlyStop | None:
        config = self.early_stop_config or EarlyStop()
        return config if self.enable_early_stop or config.enable_early_stop else None


NAMES = Names(Settings.model_fields)


def make_settings(**given: Any) -> Settings:
    """Like `Settings(...)`, but it takes vLLM's names too, and its error is a sentence for each problem."""
    return check_settings(given)


def check_settings(given: dict[str, Any], earlier_problems: Sequence[str] = ()) -> Settings:
    """Logs which of vLLM's flags change nothing. They are not kept, so that is said once."""
    found = NAMES.sort(given)
    problems = [*earlier_problems, *found.problems]
    try:
        settings = Settings(**found.values)
    except ValidationError as error:
        problems += map(_explain, error.errors())
    except BatonError as error:
        problems.append(str(error))
    if (
        given.get("distributed_executor_backend") == "external_launcher"
        and not problems
        and settings.ranks("decode") > 1
    ):
        problems.append(
            "--distributed-executor-backend external_launcher cannot be honoured with several ranks. "
            "Baton starts its own, so make the LLM in one process, and leave that out."
        )
    if len(problems) > 1:
        raise BatonError("\n  ".join([f"The settings have {len(problems)} problems:", *problems]))
    if problems:
        raise BatonError(problems[0])
    if found.without_effect:
        lines = (f"{', '.join(flags)}: {reason}." for reason, flags in found.without_effect.items())
        _log.warning("\n  ".join(["These flags of vLLM's change nothing in Baton:", *lines]))
    return settings


def from_environment() -> dict[str, Any]:
    """The settings that may hold a secret, as far as their variables are set."""
    variables = {name: f"BATON_{name.upper()}" for name in ("api_key", "admin_key", "cluster_secret", "redis")}
    return {name: os.environ[variable] for name, variable in variables.items() if os.environ.get(variable)}


def _explain(problem: Any) -> str:
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"There is no setting {name!r}."
    return f"Setting {name}: {problem['msg'].removeprefix('Value error, ').removesuffix('.')}."
