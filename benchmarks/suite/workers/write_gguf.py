"""Writes a Llama checkpoint as a GGUF file of one type, such as q8_0, without its tokenizer.

The rows of q and k are not reordered for llama.cpp's rope, so the file is good for timing only. At q4_0 the head is
q4_0 too, which is smaller than the q6_K that llama-quantize would give it.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (it teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file

folder, target, kind = Path(sys.argv[1]), Path(sys.argv[2]), gguf.GGMLQuantizationType[sys.argv[3].upper()]
config = json.loads((folder / "config.json").read_text())
writer = gguf.GGUFWriter(target, "llama")
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_head_count_kv(config["num_key_value_heads"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])
writer.add_vocab_size(config["vocab_size"])
writer.add_tokenizer_model("none")
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for shard in sorted(folder.glob("*.safetensors")):
    for name, stored in load_file(shard).items():
        theirs, values = names.get_name(name, try_suffixes=[".weight"]), stored.astype(np.float32)
        if values.ndim == 1:
            writer.add_tensor(theirs, values)
        else:
            writer.add_tensor(theirs, gguf.quantize(values, kind), raw_dtype=kind)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
