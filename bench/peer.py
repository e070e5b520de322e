"""Times llama.cpp on an F16 copy of a checkpoint, and prints its rates as JSON.

Usage: peer.py CHECKPOINT GGUF THREADS PROMPT_TOKENS NEW_TOKENS
"""

import json
import sys
import time
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  (teaches numpy to read bfloat16)
import numpy as np
from safetensors import safe_open


def convert(checkpoint: Path, target: Path) -> None:
    """The copy has no tokenizer and keeps transformers' rotary order: it is good for timing only."""
    config = json.loads((checkpoint / "config.json").read_text())
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_tokenizer_model("no_vocab")
    for add, key in [
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
    ]:
        add(config[key])
    renaming = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in sorted(checkpoint.glob("*.safetensors")):
        with safe_open(file, "numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118  (it is not a dict)
                weight = tensors.get_tensor(name)
                dtype = np.float16 if weight.ndim == 2 else np.float32
                writer.add_tensor(
                    f"{renaming.get_name(name.removesuffix('.weight'))}.weight", weight.astype(dtype)
                )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(target)


def seconds_to_decode(context: object, tokens: list[int]) -> float:
    ids = (llama_cpp.llama_token * len(tokens))(*tokens)
    start = time.perf_counter()
    if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, len(tokens))) != 0:
        sys.exit("llama.cpp failed to decode")
    llama_cpp.llama_synchronize(context)
    return time.perf_counter() - start


def measure(model_file: Path, threads: int, prompt: int, new: int) -> dict[str, float]:
    silence = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(silence, None)
    llama_cpp.llama_backend_init()
    features = llama_cpp.llama_print_system_info().decode()
    if "AVX2 = 1" not in features and "NEON = 1" not in features:
        sys.exit("this llama.cpp was built without SIMD and is no fair peer; build it from source")
    model = llama_cpp.llama_model_load_from_file(bytes(model_file), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = threads
    settings.n_ctx = settings.n_batch = max(512, prompt + new)
    rates = {}
    # The first pass warms it up.
    for _ in range(2):
        context = llama_cpp.llama_init_from_model(model, settings)
        rates = {
            "prefill_tokens_per_s": prompt / seconds_to_decode(context, [100 + at for at in range(prompt)]),
            "decode_tokens_per_s": new / sum(seconds_to_decode(context, [100 + at]) for at in range(new)),
        }
        llama_cpp.llama_free(context)
    return rates


if __name__ == "__main__":
    checkpoint, model_file = Path(sys.argv[1]), Path(sys.argv[2])
    if not model_file.exists():
        convert(checkpoint, model_file)
    print(json.dumps(measure(model_file, *map(int, sys.argv[3:6]))))
