"""SmolLM2's tokenizer as GGUF metadata. The vocabulary is Hugging Face's (Apache-2.0)."""
import json
from pathlib import Path

from huggingface_hub import hf_hub_download

from gguf_write import Metadata

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
NORMAL, CONTROL, UNUSED = 1, 3, 5


def tokenizer(size: int, path: str | None = None) -> Metadata:
    """Padded to `size` tokens. Without the `path` of a copy, tokenizer.json is downloaded."""
    source = json.loads(Path(path or hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    vocabulary, special = source["model"]["vocab"], {token["content"] for token in source["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    padding = range(len(tokens), size)
    return {
        "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "smollm", "tokenizer.ggml.merges": source["model"]["merges"],
        "tokenizer.ggml.tokens": tokens + [f"[PAD{i}]" for i in padding],
        "tokenizer.ggml.token_type": [CONTROL if token in special else NORMAL for token in tokens] + [UNUSED] * len(padding),
        "tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2, "tokenizer.ggml.add_bos_token": False,
    }
