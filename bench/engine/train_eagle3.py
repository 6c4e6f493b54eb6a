"""Trains a small EAGLE-3 head for a Llama-like chat model, on conversations that the model writes itself.

    python -m batonserve.bench.engine.train_eagle3 HuggingFaceTB/SmolLM2-135M-Instruct HEAD_FOLDER --seconds 600

The head learns the model's own distribution, three drafts deep, with each draft reading the state of the one before.
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

_OPENERS = "How What Why Write Explain Give Can I Describe Tell List Create Please Which Suggest Is Compare My"
"""The model writes the user's turn too, from one of these words on."""
_DEPTH = 3
_PEAK_RATE = 3e-3


class Corpus(NamedTuple):
    """All are [conversations, tokens, ...]."""

    tokens: Tensor
    tapped: Tensor
    """The inputs of three of the model's layers, side by side."""
    final: Tensor
    """What the model's unembedding reads."""


class Head(nn.Module):
    """Its tensors have the names of a published head's."""

    def __init__(self, config: Any, unembedding: Tensor) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.midlayer: Any = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(hidden, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * hidden, outputs, bias=False))
        self.norm = llama.LlamaRMSNorm(hidden, config.rms_norm_eps)
        self.lm_head = nn.Linear(hidden, len(unembedding), bias=False)
        self.lm_head.weight.data.copy_(unembedding)
        self._rope = llama.LlamaRotaryEmbedding(config)

    def forward(self, tapped: Tensor, embedded: Tensor) -> list[Tensor]:
        """The logits of each depth. A draft sees the keys of the model's states up to its own, and its own chain's."""
        layer = self.midlayer
        attention = layer.self_attn
        length = tapped.shape[1]
        positions = torch.arange(length, device=tapped.device)
        state = self.fc(tapped)
        keys, values, logits = [], [], []
        for depth in range(_DEPTH):
            following = embedded[:, depth + 1 :][:, :length]
            x = torch.cat([layer.input_layernorm(following), layer.hidden_norm(state)], -1)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            q, k, v = (each(x).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2) for each in projections)
            q, k = llama.apply_rotary_pos_emb(q, k, *self._rope(q, positions[None] + depth))
            keys.append(k)
            values.append(v)
            mask = torch.cat([positions[:, None] >= positions, *[positions[:, None] == positions] * depth], 1)
            mixed = nn.functional.scaled_dot_product_attention(
                q, torch.cat(keys, 2), torch.cat(values, 2), mask, enable_gqa=True
            )
            state = state + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            state = state + layer.mlp(layer.post_attention_layernorm(state))
            logits.append(self.lm_head(self.norm(state)))
        return logits


@torch.no_grad()
def write_corpus(model: Any, tokenizer: Any, batch: int, length: int, seconds: float) -> Corpus:
    """Whole batches, for about so long. Each conversation goes on past the end of a turn."""
    template = tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False)
    opening = tokenizer.encode(template.partition("\0")[0], add_special_tokens=False)
    starts = torch.tensor(
        [[*opening, tokenizer.encode(word, add_special_tokens=False)[0]] for word in _OPENERS.split()]
    )
    layers = model.config.num_hidden_layers
    deadline = time.process_time() + seconds
    pieces: list[Corpus] = []
    while not pieces or time.process_time() < deadline:
        tokens = new = starts[torch.randint(len(starts), (batch,))].to(model.device)
        cache = transformers.DynamicCache()
        tapped, final = [], []
        while tokens.shape[1] <= length:
            states = model.model(new, None, None, cache, output_hidden_states=True).hidden_states
            tapped.append(torch.cat([states[index] for index in (2, layers // 2, layers - 3)], -1))
            final.append(states[-1])
            new = torch.multinomial((model.lm_head(states[-1][:, -1]).float() / 0.7).softmax(-1), 1)
            tokens = torch.cat([tokens, new], 1)
        pieces.append(Corpus(tokens[:, :length], torch.cat(tapped, 1), torch.cat(final, 1)))
    return Corpus(*map(torch.cat, zip(*pieces, strict=True)))


def train(model: Any, corpus: Corpus, vocabulary: Tensor, batch: int, seconds: float) -> Head:
    """The model's states differ widely in size, so `fc` reads them scaled, and takes the scales in afterwards."""
    unembedding = model.lm_head.weight[vocabulary]
    scales = 1 / corpus.tapped[:16].float().abs().flatten(0, 1).quantile(0.7, 0)
    head = Head(model.config, unembedding).to(model.device)
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    started = time.process_time()
    steps = 0
    while (done := (time.process_time() - started) / seconds) < 1 or not steps:
        steps += 1
        optimizer.param_groups[0]["lr"] = _PEAK_RATE * min(steps / 30, 1) * (1 + math.cos(math.pi * min(done, 1))) / 2
        chosen = torch.randint(len(corpus.tokens), (batch,), device=model.device)
        tokens, tapped, final = (part[chosen] for part in corpus)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
            drafted = head(tapped[:, :-_DEPTH] * scales, model.model.embed_tokens(tokens).float())
            wanted = (final @ unembedding.T).float().softmax(-1)
        loss = torch.zeros((), device=model.device)
        for depth, logits in enumerate(drafted):
            ahead = wanted[:, depth + 1 :][:, : logits.shape[1]]
            loss -= 0.7**depth * (ahead * logits.float().log_softmax(-1)).sum(-1).mean()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
    print(f"Trained for {steps} steps of {batch} conversations, to a loss of {loss.item():.2f}.")
    head.fc.weight.data *= scales
    return head


def save(head: Head, config: Any, vocabulary: Tensor, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.to("cpu", torch.bfloat16) for name, tensor in head.state_dict().items()}
    save_file(tensors | {"d2t": vocabulary.cpu() - torch.arange(len(vocabulary))}, folder / "model.safetensors")
    own = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": len(vocabulary)}
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | own, indent=2))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a small EAGLE-3 head.")
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="Where the head is saved.")
    parser.add_argument("--seconds", type=float, default=600, help="Of CPU time. Writing takes about half.")
    parser.add_argument("--length", type=int, default=192, help="Of a conversation, in tokens.")
    parser.add_argument("--vocabulary", type=int, default=4096, help="The commonest tokens, which the head can draft.")
    given = parser.parse_args(arguments)

    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu else torch.float32
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype)
    model.to("cuda" if on_gpu else "cpu").requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    corpus = write_corpus(model, tokenizer, 768 if on_gpu else 64, given.length, 0.4 * given.seconds)
    print(f"The model wrote {len(corpus.tokens)} conversations of {given.length} tokens.")
    counts = torch.bincount(corpus.tokens.flatten(), minlength=model.config.vocab_size)
    vocabulary = counts.argsort(descending=True, stable=True)[: given.vocabulary].sort().values
    head = train(model, corpus, vocabulary, 32 if on_gpu else 2, 0.5 * given.seconds)
    save(head, model.config, vocabulary, given.folder)


if __name__ == "__main__":
    main()
