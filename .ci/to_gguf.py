"""Converts SmolLM2 (Llama architecture, bf16 safetensors) to an F16 GGUF file, with `gguf` and no torch.

usage: python to_gguf.py MODEL_FOLDER OUT_FILE
"""

import json
import struct
import sys
from pathlib import Path

import gguf
import numpy as np

src, out = Path(sys.argv[1]), sys.argv[2]
cfg = json.loads((src / "config.json").read_text())
tok = json.loads((src / "tokenizer.json").read_text())
heads, kv_heads = cfg["num_attention_heads"], cfg["num_key_value_heads"]
w = gguf.GGUFWriter(out, "llama")
w.add_name(src.name)
w.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
w.add_block_count(cfg["num_hidden_layers"])
w.add_context_length(cfg["max_position_embeddings"])
w.add_embedding_length(cfg["hidden_size"])
w.add_feed_forward_length(cfg["intermediate_size"])
w.add_head_count(heads)
w.add_head_count_kv(kv_heads)
w.add_vocab_size(cfg["vocab_size"])
w.add_rope_freq_base(cfg["rope_theta"])
w.add_rope_dimension_count(cfg["hidden_size"] // heads)
w.add_layer_norm_rms_eps(cfg["rms_norm_eps"])
vocab = sorted(tok["model"]["vocab"], key=tok["model"]["vocab"].get)
special = {t["id"] for t in tok["added_tokens"]}
w.add_tokenizer_model("gpt2")
w.add_tokenizer_pre("smollm")
w.add_token_list(vocab)
w.add_token_types([gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(vocab))])
w.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tok["model"]["merges"]])
w.add_bos_token_id(cfg["bos_token_id"])
w.add_eos_token_id(cfg["eos_token_id"])
w.add_add_bos_token(False)
w.add_chat_template(json.loads((src / "tokenizer_config.json").read_text())["chat_template"])
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, cfg["num_hidden_layers"])
raw = np.memmap(src / "model.safetensors", mode="r")
(n,) = struct.unpack("<Q", raw[:8].tobytes())
for name, meta in json.loads(raw[8 : 8 + n].tobytes()).items():
    if name == "__metadata__":
        continue
    assert meta["dtype"] == "BF16"
    lo, hi = (8 + n + o for o in meta["data_offsets"])
    t = (np.asarray(raw[lo:hi]).view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(meta["shape"])
    h = heads if "q_proj" in name else kv_heads if "k_proj" in name else 0
    if h:  # Hugging Face's half-split rotary layout -> llama.cpp's interleaved one
        t = t.reshape(h, 2, -1, t.shape[1]).swapaxes(1, 2).reshape(t.shape)
    w.add_tensor(names.get_name(name, try_suffixes=(".weight",)), t if t.ndim == 1 else t.astype(np.float16))
w.write_header_to_file()
w.write_kv_data_to_file()
w.write_tensors_to_file()
w.close()
