"""Race folders as applications use them. This runs in the loaders' environment, and prints JSON.

applications.py samples ORIGINAL FOLDER
applications.py text ORIGINAL BUNDLE
applications.py lower ORIGINAL GENAI_INT4 BUNDLE...
applications.py speech ORIGINAL EXPORTED VOICE_MODEL VOICE_CONFIGURATION
"""

import functools
import json
import pydoc_data.topics
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import onnxruntime_genai as genai
import torch
import transformers
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq

import graphkiln

_QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
_NEW_TOKENS, _PROMPT, _SCORED = 64, 64, 96
# "The weather is very nice today, so we are going to walk to the market and buy some fresh bread."
_PHONEMES = (
    "ðə wˈɛðɚɹ ɪz vˈɛɹi nˈaɪs tədˈeɪ, sˌoʊ wiː ɑːɹ ɡˌoʊɪŋ tə wˈɔːk "  # noqa: RUF001
    "tə ðə mˈɑːɹkɪt ænd bˈaɪ sˌʌm fɹˈɛʃ bɹˈɛd."  # noqa: RUF001
)
_WHISPER_RATE = 16000


def _one_thread() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return options


def _race(
    runs: Sequence[Callable[[], object]], rounds: int, repeats: int = 1
) -> list[dict[str, float]]:
    """Each one's median time, and its median speed-up over the first. Only a last repeat counts."""
    times = np.zeros((rounds, len(runs)))
    for turn, index, _ in np.ndindex(rounds, len(runs), repeats):
        started = time.perf_counter()
        runs[index]()
        times[turn, index] = time.perf_counter() - started
    return [
        {"ms": 1000 * statistics.median(own), "speed_up": statistics.median(times[:, 0] / own)}
        for own in times.T
    ]


class _Text:
    """A session, and the cache of the tokens that it has been given."""

    def __init__(self, session: Any) -> None:
        self.session, self.length = session, 0
        caches = (each for each in session.get_inputs() if each.name.startswith("past"))
        self.caches = {c.name: np.zeros((1, c.shape[1], 0, c.shape[3]), "f") for c in caches}

    def feed(self, tokens: Sequence[int]) -> dict[str, Any]:
        end = self.length + len(tokens)
        return self.caches | {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(self.length, end)[None],
        }

    def append(self, tokens: Sequence[int]) -> Any:
        """The last token's logits."""
        logits, *caches = self.session.run(None, self.feed(tokens))
        self.caches, self.length = (
            dict(zip(self.caches, caches, strict=True)),
            self.length + len(tokens),
        )
        return logits[0, -1]


def _genai(folder: str) -> Callable[[Sequence[int]], Any]:
    """As `_Text.append`, in onnxruntime-genai."""
    configuration = genai.Config(folder)
    decoder = {"session_options": {"intra_op_num_threads": 1}}
    configuration.overlay(json.dumps({"model": {"decoder": decoder}}))
    parameters = genai.GeneratorParams(model := genai.Model(configuration))
    parameters.set_search_options(max_length=512)
    generator = genai.Generator(model, parameters)

    def append(tokens: Sequence[int], _: object = model) -> Any:
        generator.append_tokens(np.array(tokens, np.int32))
        return generator.get_logits().reshape(-1)

    return append


def _generated(session: Any, prompt: Sequence[int]) -> list[int]:
    text, made = _Text(session), list[int]()
    for _ in range(_NEW_TOKENS):
        made.append(int(text.append(made[-1:] or prompt).argmax()))
    return made


def _tokens(original: str, topic: str = "compound") -> list[int]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    return tokenizer(pydoc_data.topics.topics[topic][:8000]).input_ids


def samples(original: str, folder: str) -> None:
    """Record a prompt and its steps. It is not the text that errors are taken on."""
    plain = ort.InferenceSession(f"{original}/model.onnx", _one_thread())
    recorded = graphkiln.record(plain, folder, max_samples=9)
    _generated(recorded, _tokens(original, "naming")[:_PROMPT])


def text(original: str, bundle: str) -> dict[str, Any]:
    """Steps and prompts of real text."""
    tokenizer, tokens = transformers.AutoTokenizer.from_pretrained(original), _tokens(original)
    plain = ort.InferenceSession(f"{original}/model.onnx", _one_thread())
    exact = graphkiln.load_session(bundle, threads=1, fallback=False)
    races = {}
    for past, new, rounds in (64, 1, 40), (1024, 1, 30), (0, 64, 15), (0, 512, 5):
        cached = _Text(plain)
        if past:
            cached.append(tokens[:past])
        runs = [
            functools.partial(s.run, None, cached.feed(tokens[past : past + new]))
            for s in (plain, exact)
        ]
        races[f"{past} {new}"] = _race(runs, rounds, 1 + (new == 1))
    question = tokenizer.apply_chat_template(_QUESTION, add_generation_prompt=True)
    return {"races": races, "is_same": _generated(plain, question) == _generated(exact, question)}


def lower(original: str, int4: str, *bundles: str) -> list[dict[str, float]]:
    """The speed of a step, and the error of all steps, in lower precision."""
    tokens = _tokens(original)
    plain = ort.InferenceSession(f"{original}/model.onnx", _one_thread())
    sessions = [graphkiln.load_session(each, threads=1, fallback=False) for each in bundles]
    entrants = [_Text(plain).append, _genai(int4), *(_Text(each).append for each in sessions)]
    logits = [[append(tokens[:_PROMPT])] for append in entrants]

    def step(append: Callable[[Sequence[int]], Any], own: list[Any]) -> None:
        own.append(append([tokens[_PROMPT + len(own) - 1]]))

    timed = _race(
        [functools.partial(step, *pair) for pair in zip(entrants, logits, strict=True)],
        _SCORED // 2,
        2,
    )
    for result, own in zip(timed, logits, strict=True):
        result["error"] = float(
            np.linalg.norm(np.subtract(own, logits[0])) / np.linalg.norm(logits[0])
        )
        want, have = (torch.tensor(np.array(each)).log_softmax(1) for each in (logits[0], own))
        result["kl"] = float((want.exp() * (want - have)).sum(1).mean())
        result["same_tokens"] = float(np.mean(np.argmax(own, 1) == np.argmax(logits[0], 1)))
    return timed


def _spoken(model: str, configuration: str) -> Any:
    voice = json.loads(Path(configuration).read_text(encoding="utf-8"))
    ids = [n for sign in "_".join(f"^{_PHONEMES}$") for n in voice["phoneme_id_map"][sign]]
    feed = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1, 0])}
    wave = ort.InferenceSession(model).run(None, feed)[0].reshape(-1)
    places = np.arange(0, len(wave), voice["audio"]["sample_rate"] / _WHISPER_RATE)
    return np.interp(places, np.arange(len(wave)), wave)


def speech(original: str, exported: str, *voice: str) -> dict[str, Any]:
    """From audio to text through optimum, with the features and the decoding of tokens."""
    audio, words = _spoken(*voice), {}

    def transcriber(folder: str, options: ort.SessionOptions) -> Callable[[], None]:
        processor = transformers.AutoProcessor.from_pretrained(folder)
        model = ORTModelForSpeechSeq2Seq.from_pretrained(folder, session_options=options)

        def transcribe() -> None:
            features = processor(audio, sampling_rate=_WHISPER_RATE, return_tensors="pt")
            words[folder] = processor.decode(
                model.generate(**features)[0], skip_special_tokens=True
            )

        return transcribe

    ours = transcriber(exported, graphkiln.session_options(exported, threads=1))
    race = _race([transcriber(original, _one_thread()), ours], 11)
    return {"race": race, "is_same": "" != words[original] == words[exported]}


if __name__ == "__main__":
    torch.set_num_threads(1)
    races: dict[str, Callable[..., object]] = {
        f.__name__: f for f in (samples, text, lower, speech)
    }
    print(json.dumps(races[sys.argv[1]](*sys.argv[2:])))
