"""Reads the pooling that a checkpoint declares: in sentence-transformers' files, or in config.json as vLLM reads it.

modules.json lists the steps from a text to its vector or score, and each step may have a folder with a config.json.
"""

import glob
import json
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from batonserve.errors import BatonError
from batonserve.models.config import ModelConfig
from batonserve.models.config_json import Json, read_json
from batonserve.models.families.table import is_headless
from batonserve.models.pooling import Embedder, Mode, Pooling, Prompts, Reranker

MODULES = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILE = "sentence_bert_config.json"
_CLASSIFIER = "ForSequenceClassification"
_OLD_MODE_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""In the order in which their vectors are joined."""
_UNSUPPORTED_OPTIONS = (
    *("do_lower_case", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
)
_TOKENIZER_OPTIONS = {"padding", "truncation", "max_length", "return_tensors", "restore_suffix"}
"""These may stand among a template's variables, and are none."""
_TOKENS_BY_METHOD = {"from_2_way_softmax": 2, "no_post_processing": 1}
Parsed = TypeVar("Parsed")


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The library has moved its classes between versions, and kept their names."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _ModelFile(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Annotated[int, msgspec.Meta(ge=1)] | None = None
    activation_fn: str | None = None


class _Modality(msgspec.Struct):
    format: str = "flat"


class _TransformerFile(msgspec.Struct):
    transformer_task: str = "feature-extraction"
    max_seq_length: Annotated[int, msgspec.Meta(ge=2)] | None = None
    modality_config: dict[str, _Modality] = {}
    processing_kwargs: dict[str, Json] = {}


class _PoolingFile(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _LogitScoreFile(msgspec.Struct):
    true_token_id: int
    false_token_id: int | None = None


class _Declared(NamedTuple):
    pooling: Pooling | None
    max_length: int | None = None


def add_pooling(config: ModelConfig, raw: Json, folder: Path | None, runner: str) -> ModelConfig:
    """`raw` is the config.json that gave `config`, and `runner` is the setting."""
    if runner == "generate":
        return config
    pooling, max_length = _read_declared(config, raw, folder)
    if not pooling and runner == "auto":
        if is_headless(config.architecture):
            raise BatonError(
                f"A {config.architecture} has no head to generate with, and the checkpoint declares no pooling. "
                "With --runner pooling, a text's embedding is its last token's hidden state."
            )
        return config
    for section in (raw, raw.get("text_config") or {}):
        if section.get("is_causal") is False or section.get("use_bidirectional_attention"):
            raise BatonError("The model's config.json asks for bidirectional attention. Baton's is causal only.")
    if pooling and "AutoModel" in (raw.get("auto_map") or {}):
        raise BatonError(
            "The model has code of its own (auto_map in config.json), which Baton never runs, and in which attention "
            """may be bidirectional. If it is the usual model, add --hf-overrides '{"auto_map": null}'."""
        )
    if isinstance(pooling, Reranker):
        _check_tokens(pooling, config.vocabulary)
    max_length = min(config.max_length, max_length or config.max_length)
    return replace(config, pooling=pooling or Embedder(), max_length=max_length)


def module_files(folder: Path) -> list[str]:
    """Patterns for the configs that modules.json names in subfolders."""
    return [glob.escape(f"{module.path}/config.json") for module in _read_modules(folder) if module.path]


def _read_declared(config: ModelConfig, raw: Json, folder: Path | None) -> _Declared:
    """Tokens in config.json come first, since an operator puts them there with --hf-overrides."""
    modules = _read_modules(folder) if folder else []
    declared = _from_modules(modules, raw, folder) if folder and modules else _Declared(None)
    prompts = declared.pooling.prompts if isinstance(declared.pooling, Reranker) else Prompts(chat=True)
    if raw.get("classifier_from_token") is not None:
        return declared._replace(pooling=replace(_token_reranker(raw, folder), prompts=prompts))
    if not declared.pooling and config.architecture.endswith(_CLASSIFIER):
        return _Declared(replace(_head_reranker(raw), sigmoid=_has_sigmoid(None, raw), prompts=prompts))
    return declared


def _from_modules(modules: list[_Module], raw: Json, folder: Path) -> _Declared:
    steps = [module for module in modules if module.kind != "Dropout"]  # which does nothing outside training
    kinds = [module.kind for module in steps]
    if kinds[:1] != ["Transformer"] or steps[0].path:
        raise BatonError(f"{folder / MODULES} must begin with a Transformer whose files are in the model's own folder.")
    options = _optional_json(folder / _TRANSFORMER_FILE)
    transformer = _parse(options, _TransformerFile, folder / _TRANSFORMER_FILE)
    for name in _UNSUPPORTED_OPTIONS:
        if options.get(name):
            raise BatonError(f"{folder / _TRANSFORMER_FILE} sets {name}, which is not supported.")
    model = _parse(_optional_json(folder / _MODEL_FILE), _ModelFile, folder / _MODEL_FILE)
    prompts = _prompts(model, transformer, folder)

    pooling: Pooling
    match transformer.transformer_task, kinds[1:]:
        case "feature-extraction", ["Pooling"] | ["Pooling", "Normalize"]:
            embedder = _embedder(folder / steps[1].path / "config.json")
            pooling = replace(embedder, normalize="Normalize" in kinds, dimensions=model.truncate_dim, prompts=prompts)
        case "text-generation", ["LogitScore"]:
            path = folder / steps[1].path / "config.json"
            tokens = _parse(read_json(path), _LogitScoreFile, path)
            reranker = Reranker(true_token=tokens.true_token_id, false_token=tokens.false_token_id)
            pooling = replace(reranker, sigmoid=_has_sigmoid(model.activation_fn, raw), prompts=prompts)
        case "sequence-classification", []:
            pooling = replace(_head_reranker(raw), sigmoid=_has_sigmoid(model.activation_fn, raw), prompts=prompts)
        case task, _:
            raise BatonError(
                f"{folder / MODULES} has the modules {', '.join(kinds)}, for the task {task}. After the Transformer, "
                "Baton runs Pooling with or without Normalize, or LogitScore, or a classifier's own head."
            )
    return _Declared(pooling, transformer.max_seq_length or _tokenizer_limit(folder))


def _read_modules(folder: Path) -> list[_Module]:
    path = folder / MODULES
    if not path.exists():
        return []
    try:
        listed = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BatonError(f"Cannot read {path}: {error}") from None
    modules = _parse(listed, list[_Module], path)
    for module in modules:
        if module.path.startswith("/") or ".." in PurePosixPath(module.path).parts:
            raise BatonError(f"In {path}, the path {module.path!r} leads out of the model's folder.")
    return modules


def _embedder(path: Path) -> Embedder:
    options = read_json(path)
    file = _parse(options, _PoolingFile, path)
    for key in _OLD_MODE_KEYS:
        if not isinstance(options.get(key), bool | None):
            raise BatonError(f"In {path}, {key} must be true or false.")
    names = file.pooling_mode or [name for key, name in _OLD_MODE_KEYS.items() if options.get(key)] or ["mean"]
    names = [names] if isinstance(names, str) else names
    known = [mode.value for mode in Mode]
    for name in names:
        if name == "cls":
            raise BatonError(f"{path} pools the first token (cls), which under causal attention sees no other.")
        if name not in known:
            raise BatonError(f"{path} has the pooling_mode {name!r}. Known ones: {', '.join(known)}.")
    return Embedder(modes=tuple(map(Mode, names)), include_prompt=file.include_prompt)


def _prompts(model: _ModelFile, transformer: _TransformerFile, folder: Path) -> Prompts:
    named = {name: text or "" for name, text in model.prompts.items()}
    if model.default_prompt_name is not None and model.default_prompt_name not in named:
        raise BatonError(f"In {folder / _MODEL_FILE}, default_prompt_name is not among the prompts.")
    variables = transformer.processing_kwargs.get("chat_template", {})
    unsupported = [name for name in ("text", "common") if transformer.processing_kwargs.get(name)]
    unsupported += sorted(variables.keys() & _TOKENIZER_OPTIONS)
    if unsupported:
        raise BatonError(
            f"In {folder / _TRANSFORMER_FILE}, processing_kwargs has {unsupported[0]}, which is not supported."
        )
    message = transformer.modality_config.get("message")
    return Prompts(
        named=named,
        default=model.default_prompt_name,
        chat=message is not None,
        parts=message is not None and message.format == "structured",
        variables=variables,
    )


def _head_reranker(raw: Json) -> Reranker:
    labels = len(raw["id2label"]) if isinstance(raw.get("id2label"), dict) else raw.get("num_labels", 2)
    if labels != 1:
        raise BatonError(
            f"The model is a classifier of {labels} labels. Baton serves those of one label, as rerankers."
        )
    pad_token = raw.get("pad_token_id")
    return Reranker(pad_token=pad_token if isinstance(pad_token, int) else None)


def _token_reranker(raw: Json, folder: Path | None) -> Reranker:
    """vLLM lists the false token first."""
    pieces = raw["classifier_from_token"]
    if not (isinstance(pieces, list) and len(pieces) in (1, 2) and all(isinstance(piece, str) for piece in pieces)):
        raise BatonError(f'classifier_from_token must be like ["no", "yes"] or ["Yes"], not {pieces!r:.200}.')
    if raw.get("method") and _TOKENS_BY_METHOD.get(str(raw["method"])) != len(pieces):
        raise BatonError(f"The method {raw['method']!r} does not make one score of the tokens {pieces}.")
    vocabulary = _read_vocabulary(folder) if folder else {}
    for piece in pieces:
        if piece not in vocabulary:
            raise BatonError(f"classifier_from_token has {piece!r}, which is no token of the model's tokenizer.json.")
    return Reranker(
        true_token=vocabulary[pieces[-1]],
        false_token=vocabulary[pieces[0]] if len(pieces) == 2 else None,
        qwen3_prompt=bool(raw.get("is_original_qwen3_reranker")),
    )


def _read_vocabulary(folder: Path) -> dict[str, int]:
    import tokenizers

    path = folder / "tokenizer.json"
    try:
        return dict(tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")).get_vocab())
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise BatonError(f"classifier_from_token needs {path}, which cannot be read: {error}") from error


def _has_sigmoid(activation: str | None, raw: Json) -> bool:
    """Older versions of sentence-transformers kept the activation in config.json."""
    section = raw.get("sentence_transformers")
    activation = activation or (section.get("activation_fn") if isinstance(section, dict) else None)
    activation = activation or raw.get("sbert_ce_default_activation_function") or "Sigmoid"
    name = str(activation).rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise BatonError(f"The model's scores go through {activation}. Baton has Sigmoid and Identity.")
    return name == "Sigmoid"


def _tokenizer_limit(folder: Path) -> int | None:
    """Newer versions of sentence-transformers keep `max_seq_length` there."""
    limit = _optional_json(folder / "tokenizer_config.json").get("model_max_length")
    return limit if isinstance(limit, int) and limit > 1 else None


def _check_tokens(reranker: Reranker, vocabulary: int) -> None:
    for token in (reranker.true_token, reranker.false_token):
        if token is not None and not 0 <= token < vocabulary:
            raise BatonError(f"The model scores by the token {token}, and its vocabulary has {vocabulary}.")


def _optional_json(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def _parse(document: Any, kind: type[Parsed], path: Path) -> Parsed:
    """A key that is null counts as left out."""
    if isinstance(document, dict):
        document = {key: value for key, value in document.items() if value is not None}
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise BatonError(f"{path} is not as sentence-transformers writes it: {error}.") from None
