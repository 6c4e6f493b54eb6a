"""What a PEFT adapter has of the embedding and the head besides factors, and the whole tables that this comes to.

PEFT saves a copy of the base's table beside the factors that change it, and on loading writes the copy over the
base's. Most copies are the base's own, and those take no room here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batonserve.errors import BatonError
from batonserve.kernels.tensor import DType, convert
from batonserve.models.adapter_tables import EMBED_TOKENS, LM_HEAD, TABLES
from batonserve.models.config import ModelConfig
from batonserve.models.config_json import Json
from batonserve.models.loading.base_tables import BaseTables, read_table, table_digest
from batonserve.models.loading.finite import check_finite
from batonserve.models.loading.mapped import Arrays

_COPIES = "base_layer.weight", "original_module.weight", "token_adapter.base_layer.weight"
_TRAINED = "modules_to_save.weight"
_TRAINED_OR_COPY = "weight"
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
TABLE_ROLES = *_COPIES, _TRAINED, _TRAINED_OR_COPY, _TOKEN_ROWS
"""What may follow the name of either module in an adapter's file, besides factors."""


class TableTensor(NamedTuple):
    name: str
    """One of `TABLES`."""
    module: str
    """What the adapter calls that."""
    role: str
    values: np.ndarray


@dataclass(frozen=True)
class SavedTables:
    """Each field goes by the module's name."""

    trained: Arrays
    """`modules_to_save`."""
    copies: Arrays
    """Of the tables that the adapter was trained on."""
    token_ids: Arrays
    """`trainable_token_indices`."""
    token_rows: Arrays
    """What takes the place of those tokens' rows."""

    @property
    def depend_on_base(self) -> bool:
        return bool(self.copies or self.token_ids)

    @property
    def tensors(self) -> Arrays:
        """For a digest. A name says how the bytes are to be read."""
        return {
            f"{name} {field} {array.dtype}": array
            for field, arrays in vars(self).items()
            for name, array in arrays.items()
        }


@dataclass(frozen=True)
class OwnTable:
    """One that an adapter cannot share with the base."""

    cause: str
    values: np.ndarray
    tokens: tuple[np.ndarray, np.ndarray] | None = None
    """The ids of rows that are replaced, and what replaces them."""

    def read(self, name: str, dtype: DType) -> np.ndarray:
        """Into memory, and in the model's type."""
        check_finite(f"The adapter's {name}", self.values, dtype)
        table = read_table(self.values, dtype)
        if self.tokens:
            ids, rows = self.tokens
            check_finite(f"The adapter's {name}", rows, dtype)
            table[ids] = convert(rows, dtype)
        return table


def read_tables(tensors: list[TableTensor], options: Json, config: ModelConfig) -> SavedTables:
    """`options` are those of adapter_config.json."""
    listed = options.get("modules_to_save") or []
    if not isinstance(listed, list) or not all(isinstance(module, str) for module in listed):
        raise BatonError("The adapter's modules_to_save is not a list of names.")
    lists_either = any(module.split(".")[-1] in ("embed_tokens", "lm_head") for module in listed)
    trains_both_as_one = bool(options.get("ensure_weight_tying")) and config.tied and lists_either

    saved = SavedTables({}, {}, {}, {})
    for tensor in tensors:
        name, module, role, values = tensor
        check_finite(f"The adapter's {module}", values)
        if role == _TOKEN_ROWS:
            saved.token_ids[name] = _token_ids(tensor, options.get("trainable_token_indices"), config)
            saved.token_rows[name] = np.array(values)
            continue
        _check_shape(tensor, config)
        is_listed = trains_both_as_one or module.endswith(tuple(listed))
        kind = saved.trained if role == _TRAINED or (role == _TRAINED_OR_COPY and is_listed) else saved.copies
        if name in kind and table_digest(kind[name], "float32") != table_digest(values, "float32"):
            raise BatonError(f"The adapter has two different tables for {module}.")
        kind[name] = values
    if trains_both_as_one and len(saved.trained) == 1:
        saved.trained.update(dict.fromkeys(TABLES, *saved.trained.values()))
    return saved


def own_tables(saved: SavedTables, base: BaseTables, dtype: DType, with_head: bool) -> dict[str, OwnTable]:
    """The tables that PEFT would compute with on this base, where they are not the base's."""
    copies = saved.copies
    digests = {name: table_digest(copy, dtype) for name, copy in copies.items()}
    if base.tied:  # then a copy that PEFT writes over either table changes both
        if len(set(digests.values())) > 1:
            raise BatonError(
                f"The adapter was trained on a model whose {EMBED_TOKENS} and {LM_HEAD} differ, and this one ties them."
            )
        copies = {name: copy for copy in copies.values() for name in TABLES}
        digests = {name: digest for digest in digests.values() for name in TABLES}
    tokens = {name: (ids, saved.token_rows[name]) for name, ids in saved.token_ids.items()}
    if base.tied and EMBED_TOKENS in tokens:
        tokens.setdefault(LM_HEAD, tokens[EMBED_TOKENS])

    tables = {}
    for name in TABLES if with_head else [EMBED_TOKENS]:
        if name in saved.trained:
            tables[name] = OwnTable(f"{name} is in modules_to_save", saved.trained[name])
        elif name in tokens:
            values = copies[name] if name in copies else base.read(name, dtype)
            if values is None:
                raise BatonError(
                    f"The adapter's trainable_token_indices change {name}, and no file has the base's unquantised and "
                    "as it is served. Save the adapter with save_embedding_layers=True."
                )
            tables[name] = OwnTable(f"trainable_token_indices change {name}", values, tokens[name])
        elif name in copies and name not in base.digests:
            tables[name] = OwnTable(f"it has a copy of {name}, and the base's is quantised or random", copies[name])
        elif name in copies and digests[name] != base.digests[name]:
            tables[name] = OwnTable(f"its copy of {name} differs from the base's", copies[name])
    return tables


def _check_shape(tensor: TableTensor, config: ModelConfig) -> None:
    shape = tensor.values.shape
    if shape[1:] != (config.hidden,):
        raise BatonError(
            f"The adapter's {tensor.module} has the shape {shape}, and is {config.vocabulary} by {config.hidden} here."
        )
    if shape[0] != config.vocabulary:
        raise BatonError(
            f"The adapter was trained with a vocabulary that was resized to {shape[0]} tokens, and the model has "
            f"{config.vocabulary}. Serve the resized model, with its tokenizer, as the base."
        )


def _token_ids(tensor: TableTensor, indices: object, config: ModelConfig) -> np.ndarray:
    """`indices` is one list, or a list for each module. A tied head may go by the embedding's."""
    if isinstance(indices, dict):
        own = [ids for module, ids in indices.items() if tensor.module.endswith(module)]
        indices = next(iter(own or indices.values()), None)
    if not isinstance(indices, list) or not all(type(token) is int for token in indices):
        raise BatonError(f"The adapter has trained tokens in {tensor.module}, and no list in trainable_token_indices.")
    if outside := [token for token in indices if not 0 <= token < config.vocabulary]:
        raise BatonError(
            f"The adapter's trainable_token_indices have {outside[0]}, and the model has {config.vocabulary} tokens. "
            "If it was resized for training, serve the resized model, with its tokenizer, as the base."
        )
    if tensor.values.shape != (len(set(indices)), config.hidden) or len(set(indices)) < len(indices):
        raise BatonError(
            f"The adapter's trained tokens in {tensor.module} have the shape {tensor.values.shape}. They need one row "
            f"of {config.hidden} for each of the trainable_token_indices, and no index may be repeated."
        )
    return np.array(indices, np.int64)
