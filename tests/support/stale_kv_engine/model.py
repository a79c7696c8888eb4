"""A Llama forward pass over caches that the caller owns, which transformers' own would make dear and awkward."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch.nn import functional


class Span(NamedTuple):
    """Tokens to run at a position. They attend to all that the cache holds before it, whoever put it there."""

    tokens: list[int]
    start: int
    cache: torch.Tensor


def _linear(*weights):
    """Decoding is bound by memory. Half-precision weights halve its cost, and the arithmetic stays in float32."""
    packed = torch.ops.quantized.linear_prepack_fp16(torch.cat(weights).float(), None)
    return lambda rows: torch.ops.quantized.linear_dynamic_fp16(rows, packed)


class _Layer:
    def __init__(self, weights, index):
        def named(*names):
            return [weights[f"model.layers.{index}.{name}.weight"] for name in names]

        norms = named("input_layernorm", "post_attention_layernorm")
        self.attention_norm, self.mlp_norm = (norm.float() for norm in norms)
        self.query_key_value = _linear(*named("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"))
        self.output = _linear(*named("self_attn.o_proj"))
        self.gate_up = _linear(*named("mlp.gate_proj", "mlp.up_proj"))
        self.down = _linear(*named("mlp.down_proj"))


class Model:
    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        weights = load_file(folder / "model.safetensors")
        self.end_token = config["eos_token_id"]
        self._heads, self._kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self._width = config["hidden_size"] // self._heads
        self._epsilon = config["rms_norm_eps"]
        self._frequencies = config["rope_theta"] ** -(torch.arange(0, self._width, 2) / self._width)
        self._embedding = weights["model.embed_tokens.weight"]
        self._layers = [_Layer(weights, index) for index in range(config["num_hidden_layers"])]
        self._last_norm = weights["model.norm.weight"].float()
        self._logits = _linear(self._embedding)

    def empty_cache(self, tokens):
        """Indexed by layer, key or value, head and token."""
        return torch.zeros(len(self._layers), 2, self._kv_heads, tokens, self._width)

    def forward(self, spans):
        """Writes each span's keys and values to its cache, and returns the logits that follow each."""
        sizes = [len(span.tokens) for span in spans]
        positions = torch.cat([torch.arange(len(span.tokens)) + span.start for span in spans])
        angles = torch.outer(positions, self._frequencies).repeat(1, 2)
        cosine, sine = angles.cos(), angles.sin()
        hidden = self._embedding[[token for span in spans for token in span.tokens]].float()
        for index, layer in enumerate(self._layers):
            projected = layer.query_key_value(self._norm(hidden, layer.attention_norm))
            heads = projected.view(len(hidden), -1, self._width).transpose(0, 1)
            # A key is rotated before it is stored, so a stale one keeps the position that it was written at.
            turning = heads[: self._heads + self._kv_heads]
            low, high = turning.chunk(2, -1)
            turning.copy_(turning * cosine + torch.cat([-high, low], -1) * sine)
            attended = [self._attend(index, *pair) for pair in zip(spans, heads.split(sizes, 1), strict=True)]
            hidden += layer.output(torch.cat(attended))
            gate, up = layer.gate_up(self._norm(hidden, layer.mlp_norm)).chunk(2, -1)
            hidden += layer.down(functional.silu(gate) * up)
        return self._logits(self._norm(hidden[torch.tensor(sizes).cumsum(0) - 1], self._last_norm))

    def _attend(self, layer, span, heads):
        count = len(span.tokens)
        queries, fresh = heads[: self._heads], heads[self._heads :]
        cache = span.cache[layer, :, :, : span.start + count]
        cache[:, :, span.start :] = fresh.unflatten(0, (2, -1))
        keys, values = cache
        if count == 1:
            # The heads that share keys go as one matrix, so that the keys are read once.
            scores = queries.reshape(self._kv_heads, -1, self._width) @ keys.mT * self._width**-0.5
            return (scores.softmax(-1) @ values).view(1, -1)
        assert span.start == 0, "a prompt is prefilled in one piece"
        attended = functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], is_causal=True, enable_gqa=True
        )
        return attended[0].transpose(0, 1).flatten(1)

    def _norm(self, hidden, weight):
        return functional.rms_norm(hidden, weight.shape, weight, self._epsilon)
