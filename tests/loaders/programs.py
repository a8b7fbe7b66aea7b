"""Make small random models, and use them with the real loaders. This runs in their environment.

programs.py export FOLDER
programs.py use ORIGINALS EXPORTED     prints JSON
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import onnxruntime_genai as genai
import tokenizers
import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSeq2SeqLM
from sentence_transformers import SentenceTransformer

import graphkiln

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{number}" for number in range(124))]
IDS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
PROMPT, NEW_TOKENS = [5, 9, 33, 71], 8
GREEDY = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}


def export(folder):
    torch.manual_seed(0)
    chat = transformers.LlamaConfig(**IDS, **SIZES, num_key_value_heads=2, initializer_range=0.3)
    both = {"vocab_size": len(WORDS), "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1}
    translator = transformers.T5Config(
        **both, num_heads=4, decoder_start_token_id=0, initializer_factor=3.0
    )
    models = {
        "chat": (
            transformers.LlamaForCausalLM(chat).bfloat16().float(),
            "text-generation-with-past",
        ),
        "translator": (
            transformers.T5ForConditionalGeneration(translator),
            "text2text-generation-with-past",
        ),
        "embedder": (
            transformers.BertModel(transformers.BertConfig(**IDS, **SIZES)),
            "feature-extraction",
        ),
    }
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    for name, (model, task) in models.items():
        onnx_export_from_model(model.eval(), folder / name, task=task, do_validation=False)
        tokenizer.save_pretrained(folder / name)


def generated(loader, folder, options):
    model = loader.from_pretrained(folder, session_options=options)
    return model.generate(input_ids=torch.tensor([PROMPT]), **GREEDY)[0].tolist()


def embedded(folder, options):
    model = SentenceTransformer(
        str(folder), backend="onnx", model_kwargs={"session_options": options}
    )
    return model.encode(["w1 w2 w3", "w77"]).tolist()


def with_genai(folder):
    parameters = genai.GeneratorParams(model := genai.Model(str(folder)))
    length = len(PROMPT) + NEW_TOKENS
    parameters.set_search_options(max_length=length, min_length=length)
    (generator := genai.Generator(model, parameters)).append_tokens(np.int32(PROMPT))
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


def use(originals, exported):
    uses = {
        "chat": lambda *given: generated(ORTModelForCausalLM, *given),
        "translator": lambda *given: generated(ORTModelForSeq2SeqLM, *given),
        "embedder": embedded,
    }
    results = {
        name: {
            "original": run(originals / name, ort.SessionOptions()),
            "as it is": run(exported / name, ort.SessionOptions()),
            "native": run(exported / name, graphkiln.session_options(exported / name)),
        }
        for name, run in uses.items()
    }
    results["chat"]["genai"] = with_genai(exported / "chat")
    keyed = shutil.copytree(exported / "chat", exported / "keyed")
    configuration = json.loads((keyed / "genai_config.json").read_text())
    (library,) = keyed.glob("native/*.so")
    options = configuration["model"]["decoder"]["session_options"]
    options |= {
        "custom_ops_library": f"native/{library.name}",
        "enable_profiling": str(keyed / "run"),
    }
    (keyed / "genai_config.json").write_text(json.dumps(configuration))
    results["chat"]["genai, native"] = with_genai(keyed)
    print(json.dumps(results))


if __name__ == "__main__":
    {"export": export, "use": use}[sys.argv[1]](*map(Path, sys.argv[2:]))
