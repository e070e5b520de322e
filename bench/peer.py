"""Times llama.cpp on a copy of a checkpoint, and prints the result as JSON.

Usage: peer.py CHECKPOINT KIND THREADS SEQUENCES PROMPT_TOKENS NEW_TOKENS, where KIND is F16, Q8_0 or Q4_0
"""

import hashlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  (teaches numpy to read bfloat16)
import numpy as np
from common import WORK
from safetensors import safe_open

SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


def convert(checkpoint: Path, target: Path) -> None:
    """The copy keeps transformers' rotary order, and assumes a BPE tokenizer: it is good for timing only."""
    config = json.loads((checkpoint / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    tokens, _, kinds = zip(*gguf.BpeVocab(checkpoint).all_tokens(), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer, quiet=True)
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


def copy_of(checkpoint: Path, kind: str) -> Path:
    """It is made once. Another checkpoint, or a changed one, has another place."""
    files = [checkpoint / "config.json", *sorted(checkpoint.glob("*.safetensors"))]
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    target = WORK / f"{hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]}-{kind}.gguf"
    if not target.exists():
        partial, settings = target.with_suffix(".partial"), llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if kind == "F16":
            convert(checkpoint, partial)
        elif llama_cpp.llama_model_quantize(bytes(copy_of(checkpoint, "F16")), bytes(partial), settings) != 0:
            sys.exit("llama.cpp failed to quantize")
        partial.rename(target)
    return target


def seconds_to_decode(context: Any, sequences: int, positions: range) -> float:
    batch = llama_cpp.llama_batch_init(sequences * len(positions), 0, 1)
    for sequence in range(sequences):
        for position in positions:
            at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
            batch.token[at], batch.pos[at], batch.logits[at] = (
                100 + position,
                position,
                position == positions[-1],
            )
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
    start = time.perf_counter()
    if llama_cpp.llama_decode(context, batch) != 0:
        sys.exit("llama.cpp failed to decode")
    llama_cpp.llama_synchronize(context)
    seconds = time.perf_counter() - start
    llama_cpp.llama_batch_free(batch)
    return seconds


def measure(model_file: Path, threads: int, sequences: int, prompt: int, new: int) -> dict[str, float]:
    features = llama_cpp.llama_print_system_info().decode()
    if "AVX2 = 1" not in features and "NEON = 1" not in features:
        sys.exit("this llama.cpp was built without SIMD and is no fair peer; build it from source")
    start, settings = time.perf_counter(), llama_cpp.llama_context_default_params()
    model = llama_cpp.llama_model_load_from_file(bytes(model_file), llama_cpp.llama_model_default_params())
    settings.n_threads = settings.n_threads_batch = threads
    settings.n_ctx = settings.n_batch = sequences * max(512, prompt + new)
    settings.n_seq_max = sequences
    context = llama_cpp.llama_init_from_model(model, settings)
    seconds_to_decode(context, sequences, range(prompt))
    first = time.perf_counter() - start
    # The rates are those of a warm process.
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
    prefill = seconds_to_decode(context, sequences, range(prompt))
    decode = sum(
        seconds_to_decode(context, sequences, range(at, at + 1)) for at in range(prompt, prompt + new)
    )
    return {
        "first_token_s": first,
        "prefill_tokens_per_s": sequences * prompt / prefill,
        "decode_tokens_per_s": sequences * new / decode,
        "tokens_per_s": sequences * (new + 1) / (prefill + decode),
    }


if __name__ == "__main__":
    llama_cpp.llama_log_set(SILENCE, None)
    llama_cpp.llama_backend_init()
    print(json.dumps(measure(copy_of(Path(sys.argv[1]), sys.argv[2]), *map(int, sys.argv[3:7]))))
