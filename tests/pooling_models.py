"""Small random embedding models and rerankers, in the layouts in which such models are published."""

import json
import shutil

import tokenizers
from rig import BACKEND
from tiny import rewritten
from transformers import PreTrainedTokenizerFast

from batonserve import LLM
from batonserve.messages import PoolingTask, Record
from batonserve.models.loading.checkpoint import open_checkpoint
from batonserve.models.loading.tokenizer_files import BYTES
from batonserve.sampling_params import SamplingParams

_MERGES = [("y", "e"), ("ye", "s"), ("n", "o")]
YES, NO = 257, 258
END_OF_TEXT, IM_START, IM_END, THINK, END_THINK = range(259, 264)
QUERY_PROMPT = "Instruct: find it\nQuery:"
CHAT_TEMPLATE = (
    "{% for m in messages if m.role in ('system', 'user') %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PAIR_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }} {{ m.content }}<|im_end|>"
    "{% endfor %}<|im_start|>assistant\n<think></think>{{ mood }}"
)
VLLM_OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}
TEXTS = ["yes", "Ünïcode, and no more. 世界", "The quick brown fox jumps over the lazy dog. " * 3, ""]


def save_tokenizer(folder, template, ends_texts=False):
    """Qwen's kind: bytes, with single tokens for yes and no. Qwen3-Embedding's ends each text with a token."""
    pieces = dict(BYTES) | {"".join(pair): 256 + index for index, pair in enumerate(_MERGES)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, _MERGES))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    core.add_tokens(["<think>", "</think>"])
    if ends_texts:
        ending = [("<|endoftext|>", END_OF_TEXT)]
        core.post_processor = tokenizers.processors.TemplateProcessing(
            "$A <|endoftext|>", "$A $B <|endoftext|>", ending
        )
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special).save_pretrained(folder)


def write_files(folder, files):
    for name, document in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(document))
    return folder


def modules(*kinds):
    """Under the names that sentence-transformers had before its sixth version."""
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    return [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(zip(paths, ("Transformer", *kinds), strict=True))
    ]


def embedder(checkpoints, *modes, family="Qwen3", seed=0, **changes):
    """As Qwen3-Embedding is published: a causal LM's config over weights with no `model.` and no head."""
    modes = modes or ("lasttoken",)
    folder = checkpoints.root / "-".join(["embedder", family, str(seed), *modes, *changes])
    if not folder.exists():
        source = checkpoints.get(family, **changes | ({"seed": seed} if seed else {}))
        arrays = open_checkpoint(source)
        rewritten(source, folder, {n.removeprefix("model."): a for n, a in arrays.items() if "lm_head" not in n})
        save_tokenizer(folder, CHAT_TEMPLATE, ends_texts=True)
        pooling = {"word_embedding_dimension": 96, "pooling_mode_mean_tokens": False, "include_prompt": True}
        files = {
            "modules.json": modules("Pooling", "Normalize"),
            "1_Pooling/config.json": pooling | {f"pooling_mode_{mode}": True for mode in modes},
            "config_sentence_transformers.json": {
                "prompts": {"query": QUERY_PROMPT, "document": ""},
                "default_prompt_name": None,
            },
        }
        write_files(folder, files)
    return folder


def causal_reranker(checkpoints, template=CHAT_TEMPLATE, family="Qwen3", **changes):
    """As Qwen3-Reranker was first published: a causal LM, with nothing to say that it is a reranker."""
    folder = checkpoints.root / "-".join(["causal", family, str(len(template)), *changes])
    if not folder.exists():
        shutil.copytree(checkpoints.get(family, **changes), folder)
        save_tokenizer(folder, template)
    return folder


def reranker(checkpoints):
    """As Qwen3-Reranker is published now: with sentence-transformers' files, and a template for pairs."""
    folder = checkpoints.root / "reranker"
    if not folder.exists():
        shutil.copytree(causal_reranker(checkpoints, PAIR_TEMPLATE, tie_word_embeddings=True), folder)
        listed = modules("LogitScore")
        listed[1]["type"] = "sentence_transformers.cross_encoder.modules.logit_score.LogitScore"
        logits = {"method": "forward", "method_output_name": "logits"}
        files = {
            "modules.json": listed,
            "1_LogitScore/config.json": {"true_token_id": YES, "false_token_id": NO},
            "sentence_bert_config.json": {
                "transformer_task": "text-generation",
                "modality_config": {"text": logits, "message": logits | {"format": "flat"}},
                "module_output_name": "causal_logits",
            },
            "config_sentence_transformers.json": {
                "model_type": "CrossEncoder",
                "prompts": {"query": "Find it"},
                "default_prompt_name": "query",
                "activation_fn": "torch.nn.modules.activation.Sigmoid",
            },
        }
        write_files(folder, files)
    return folder


def classifier(checkpoints):
    """A reranker that has been converted: its `score` head is the difference of two rows of the unembedding."""
    folder = checkpoints.root / "classifier"
    if not folder.exists():
        source = causal_reranker(checkpoints)
        arrays = open_checkpoint(source)
        head = arrays.pop("lm_head.weight")
        config = {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "yes"}}
        config |= {"label2id": {"yes": 0}, "pad_token_id": END_OF_TEXT}
        rewritten(source, folder, arrays | {"score.weight": head[[YES]] - head[[NO]]}, **config)
        save_tokenizer(folder, None, ends_texts=True)
    return folder


def llm_for(folder, **settings):
    defaults = {"device": "cpu", "cpu_threads": 1, "max_num_seqs": 4, "max_num_batched_tokens": 48}
    return LLM(folder, backend=BACKEND, **defaults | {"num_gpu_blocks_override": 128} | settings)


def pooling_record(tokens, first=None, adapter=None):
    first = len(tokens) - 1 if first is None else first
    return Record(list(tokens), len(tokens), SamplingParams(), adapter=adapter, pooling=PoolingTask(first))


def pool(engine, records):
    """Each one's report, which has its bits."""
    sequences = [engine.prepare_pooling(str(index), record) for index, record in enumerate(records)]
    reports = {int(output.attempt): output.prompt_report for output in engine.run(sequences)}
    assert engine.cache.pool.held == 0
    return [reports[index] for index in range(len(records))]


def bits(reports):
    return [report.pooled for report in reports]


def pooled_alone(engine, records):
    """What exactness is measured against: each by itself, with a cold cache."""
    found = []
    for record in records:
        engine.cache.forget()
        found += bits(pool(engine, [record]))
    return found
