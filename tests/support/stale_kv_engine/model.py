"""A Llama forward pass over caches that the caller owns, which transformers' own would make dear and awkward."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch.nn import functional

from . import linear


class Span(NamedTuple):
    """Tokens to run at a position. They attend to all that the cache holds before it, whoever put it there."""

    tokens: list[int]
    start: int
    cache: torch.Tensor
    outputs: int = 1  # how many of its last tokens need logits


class _Layer:
    def __init__(self, weights, index, pack):
        def named(*names):
            return [weights[f"model.layers.{index}.{name}.weight"] for name in names]

        norms = named("input_layernorm", "post_attention_layernorm")
        self.attention_norm, self.mlp_norm = (norm.float() for norm in norms)
        self.query_key_value = pack(*named("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"))
        self.output = pack(*named("self_attn.o_proj"))
        self.gate_up = pack(*named("mlp.gate_proj", "mlp.up_proj"))
        self.down = pack(*named("mlp.down_proj"))


class _Attention:
    """One span's attention, with all that the layers share worked out once."""

    def __init__(self, span, group):
        self._count = len(span.tokens)
        end = span.start + self._count
        self._fresh = span.cache[:, :, :, span.start : end].unbind()
        self._keys, self._values = (span.cache[:, side, None, :, :end].unbind() for side in (0, 1))
        self._causal = span.start == 0
        self._mask = None
        if not self._causal and self._count > 1:
            self._mask = torch.full((self._count, end), -torch.inf).triu_(span.start + 1).repeat(group, 1)

    def __call__(self, layer, queries, fresh):
        self._fresh[layer].copy_(fresh)
        keys, values = self._keys[layer], self._values[layer]
        if self._causal:
            attended = functional.scaled_dot_product_attention(
                queries[None], keys, values, is_causal=True, enable_gqa=True
            )
        else:
            # The heads that share keys go as one matrix, so that the keys are read once.
            grouped = queries.reshape(1, keys.shape[1], -1, keys.shape[3])
            attended = functional.scaled_dot_product_attention(grouped, keys, values, self._mask)
        return attended.reshape(queries.shape).transpose(0, 1).reshape(self._count, -1)


class Model:
    def __init__(self, folder, *, int8=False):
        config = json.loads((folder / "config.json").read_text())
        weights = load_file(folder / "model.safetensors")
        self.end_token = config["eos_token_id"]
        self._heads, self._kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self._width = config["hidden_size"] // self._heads
        self._epsilon = config["rms_norm_eps"]
        self._frequencies = config["rope_theta"] ** -(torch.arange(0, self._width, 2) / self._width)
        self._embedding = weights["model.embed_tokens.weight"]
        pack = linear.int8 if int8 else linear.half
        self._layers = [_Layer(weights, index, pack) for index in range(config["num_hidden_layers"])]
        self._last_norm = weights["model.norm.weight"].float()
        self._logits = linear.half(self._embedding)

    def empty_cache(self, tokens):
        """Indexed by layer, key or value, head and token. Its memory is not cleared."""
        return torch.empty(len(self._layers), 2, self._kv_heads, tokens, self._width)

    def forward(self, spans):
        """Writes each span's keys and values to its cache, and returns for each a row of logits for each output."""
        sizes = [len(span.tokens) for span in spans]
        positions = torch.cat([torch.arange(len(span.tokens)) + span.start for span in spans])
        angles = torch.outer(positions, self._frequencies)[:, None]
        cosine, sine = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)
        wanted = torch.cat([torch.arange(len(span.tokens)) >= len(span.tokens) - span.outputs for span in spans])
        attentions = [_Attention(span, self._heads // self._kv_heads) for span in spans]
        hidden = self._embedding[[token for span in spans for token in span.tokens]].float()
        for index, layer in enumerate(self._layers):
            heads = layer.query_key_value(self._norm(hidden, layer.attention_norm)).view(len(hidden), -1, self._width)
            # A key is rotated before it is stored, so a stale one keeps the position that it was written at.
            turning = heads[:, : self._heads + self._kv_heads]
            turned = turning.roll(self._width // 2, -1).mul_(sine)
            turning.mul_(cosine).add_(turned)
            queries = heads[:, : self._heads].transpose(0, 1).split(sizes, 1)
            fresh = heads[:, self._heads :].transpose(0, 1).unflatten(0, (2, -1)).split(sizes, 2)
            attended = torch.cat(
                [attend(index, *rest) for attend, *rest in zip(attentions, queries, fresh, strict=True)]
            )
            if layer is self._layers[-1]:
                hidden, attended = hidden[wanted], attended[wanted]
            hidden += layer.output(attended)
            gate, up = layer.gate_up(self._norm(hidden, layer.mlp_norm)).chunk(2, -1)
            hidden += layer.down(functional.silu(gate).mul_(up))
        return self._logits(self._norm(hidden, self._last_norm)).split([span.outputs for span in spans])

    def _norm(self, hidden, weight):
        return functional.rms_norm(hidden, weight.shape, weight, self._epsilon)
