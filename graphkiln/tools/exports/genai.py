"""The `genai_config.json` by which onnxruntime-genai runs one of optimum's language models."""

import json
import re
from pathlib import Path
from typing import Any

import onnx

CONFIG = "genai_config.json"

_STEP_INPUTS = frozenset({"input_ids", "attention_mask", "position_ids"})
_CACHE = re.compile(r"past_key_values\.\d+\.(key|value)")
_CONTEXTS = "max_position_embeddings", "n_positions", "seq_length"


def configuration(folder: Path, place: str, graph: onnx.GraphProto) -> dict[str, Any] | None:
    """None unless `graph`, at `place` in `folder`, is one, and `config.json` has its facts."""
    caches = [value for value in graph.input if _CACHE.fullmatch(value.name)]
    others = {value.name for value in graph.input} - {value.name for value in caches}
    if not caches or "input_ids" not in others or others - _STEP_INPUTS:
        return None
    try:
        given = json.loads((folder / "config.json").read_bytes())
        _, heads, _, head_size = (size.dim_value for size in caches[0].type.tensor_type.shape.dim)
        context = next(given[name] for name in _CONTEXTS if name in given)
        ending, vocabulary = given["eos_token_id"], given["vocab_size"]
        first_ending = ending[0] if isinstance(ending, list) else ending
        queries = given.get("num_attention_heads", given.get("n_head", heads))
    except (OSError, ValueError, LookupError, TypeError, StopIteration):
        return None
    if not (heads and head_size) or first_ending is None:
        return None
    decoder = {
        "filename": place,
        "session_options": {"provider_options": []},
        "head_size": head_size,
        "hidden_size": given.get("hidden_size", given.get("n_embd", queries * head_size)),
        "num_attention_heads": queries,
        "num_key_value_heads": heads,
        "num_hidden_layers": len(caches) // 2,
        "inputs": {name: name for name in sorted(others)}
        | {f"past_{half}_names": f"past_key_values.%d.{half}" for half in ("key", "value")},
        "outputs": {"logits": graph.output[0].name}
        | {f"present_{half}_names": f"present.%d.{half}" for half in ("key", "value")},
    }
    tokens = {
        name: first_ending if given.get(name) is None else given[name]
        for name in ("bos_token_id", "pad_token_id")
    }
    model = {"type": "decoder", "context_length": context, "vocab_size": vocabulary}
    return {
        "model": model | tokens | {"eos_token_id": ending, "decoder": decoder},
        # Each step gives a longer cache, so it cannot be written in place.
        "search": {"max_length": context, "past_present_share_buffer": False},
    }
