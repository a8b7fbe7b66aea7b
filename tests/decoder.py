"""A small language model as optimum exports one: a KV cache, grouped heads and a tied table."""

import json

import numpy as np
import onnx

from tests.conformance.judge import assert_same_values
from tests.graphs import normal, parse, run

WORDS, WIDTH, HEADS, SHARED, SIZE = 200, 64, 4, 2, 16

_START = """e = Gather(table, input_ids)
    f = Cast <to=1> (position_ids) f1 = Unsqueeze(f, axes13) angle = Mul(f1, rates)
    cos = Cos(angle) sin = Sin(angle)
    new = Shape <start=1> (input_ids) all = Shape <start=1> (attention_mask)
    n0 = Squeeze(new) a0 = Squeeze(all) p0 = Sub(a0, n0)
    rows = Range(p0, a0, one) columns = Range(zero, a0, one) r1 = Unsqueeze(rows, axes1)
    causal = LessOrEqual(columns, r1) m = Cast <to=9> (attention_mask) m1 = Unsqueeze(m, axes12)
    seen = And(causal, m1) mask = Where(seen, nothing, lowest) x0 = Identity(e)"""
_ROTATED = """X_a = MatMul(h#, wX) X_b = Reshape(X_a, splitX) X_c = Transpose <perm=[0,2,1,3]> (X_b)
    X_l, X_r = Split <axis=3, num_outputs=2> (X_c) X_n = Neg(X_r) X_t = Concat <axis=3> (X_n, X_l)
    X_u = Mul(X_c, cos) X_v = Mul(X_t, sin) X_ = Add(X_u, X_v) """
_REPEATED = """X_p = Unsqueeze(PRESENT, axes2) X_e = Expand(X_p, twice)
    X_s = Shape <start=2> (PRESENT)
    X_h = Shape <end=1> (PRESENT) X_i = Concat <axis=0> (X_h, heads, X_s)
    X_all = Reshape <allowzero=1> (X_e, X_i) """


def _layer(number):
    def named(text, name):
        return (
            text.replace("wX", f"w{name}#")
            .replace("splitX", f"split{name}")
            .replace("X_", f"{name}#_")
        )

    key, value = (f'"present.#.{half}"' for half in ("key", "value"))
    return (
        "h# = LayerNormalization(x#, gain) "
        + named(_ROTATED, "q")
        + named(_ROTATED, "k")
        + "v#a = MatMul(h#, wv#) v#b = Reshape(v#a, splitk) v#_ = Transpose <perm=[0,2,1,3]> (v#b) "
        + f'{key} = Concat <axis=2> ("past_key_values.#.key", k#_) '
        + f'{value} = Concat <axis=2> ("past_key_values.#.value", v#_) '
        + named(_REPEATED.replace("PRESENT", key), "k")
        + named(_REPEATED.replace("PRESENT", value), "v")
        + f"""t# = Transpose <perm=[0,1,3,2]> (k#_all) s# = MatMul(q#_, t#) u# = Add(s#, mask)
        o# = Softmax(u#) j# = MatMul(o#, v#_all) l# = Transpose <perm=[0,2,1,3]> (j#)
        g# = Reshape(l#, joined) d# = MatMul(g#, wo#) x{number + 1} = Add(x#, d#) """
    ).replace("#", str(number))


def bfloats(*shape, seed=0):
    """Weights that bfloat16 holds exactly."""
    return ((normal(*shape, seed=seed) / 8).view(np.uint32) & 0xFFFF0000).view(np.float32)


def build(layers=2):
    def caches(prefix, length):
        names = (f"{prefix}.{n}.{half}" for n in range(layers) for half in ("key", "value"))
        return ", ".join(f'float[batch,{SHARED},{length},{SIZE}] "{name}"' for name in names)

    ends = "int64[batch,new] input_ids, int64[batch,total] attention_mask"
    ends += ", int64[batch,new] position_ids"
    body = " ".join([_START, *map(_layer, range(layers)), f"logits = MatMul(x{layers}, head)"])
    widths = {"q": WIDTH, "k": SHARED * SIZE, "v": SHARED * SIZE, "o": WIDTH}
    names = [(f"w{kind}{n}", width) for n in range(layers) for kind, width in widths.items()]
    weights = {name: bfloats(WIDTH, width, seed=i) for i, (name, width) in enumerate(names)}
    lists = {"axes1": [1], "axes2": [2], "axes12": [1, 2], "axes13": [1, 3], "zero": 0, "one": 1}
    lists |= {"splitq": [0, 0, HEADS, SIZE], "splitk": [0, 0, SHARED, SIZE], "heads": [HEADS]}
    lists |= {"joined": [0, 0, WIDTH], "twice": [1, 1, HEADS // SHARED, 1, 1]}
    return parse(
        f"""g ({ends}, {caches("past_key_values", "past")})
        => (float[batch,new,{WORDS}] logits, {caches("present", "total")}) {{ {body} }}""",
        table=(table := bfloats(WORDS, WIDTH, seed=99) * 8),
        head=table.T.copy(),
        rates=np.tile(np.float32(0.5) ** np.arange(SIZE // 2, dtype="f"), 2),
        gain=np.ones(WIDTH, "f"),
        nothing=np.float32(0),
        lowest=np.finfo(np.float32).min,
        **{name: np.array(value, np.int64) for name, value in lists.items()},
        **weights,
    )


def feed(new, past=0, batch=1, layers=2):
    ids = np.random.default_rng(new).integers(0, WORDS, (batch, new))
    names = (f"past_key_values.{n}.{half}" for n in range(layers) for half in ("key", "value"))
    return {
        "input_ids": ids,
        "attention_mask": np.ones((batch, past + new), np.int64),
        "position_ids": np.tile(np.arange(past, past + new), (batch, 1)),
    } | {name: normal(batch, SHARED, past, SIZE, seed=i) for i, name in enumerate(names)}


def write_folder(folder):
    """Two graphs with the same weights, a variant of one, and an application's files."""
    (folder / "1_Pooling").mkdir(parents=True)
    onnx.save(
        build(), folder / "decoder.onnx", save_as_external_data=True, location="decoder.onnx_data"
    )
    text = f"g (float[n,{WIDTH}] x) => (float[n,{WORDS}] y) {{ m = MatMul(x, w) y = Sigmoid(m) }}"
    onnx.save(parse(text, w=bfloats(WORDS, WIDTH, seed=99).T * 8), folder / "scorer.onnx")
    (folder / "scorer_quantized.onnx").write_bytes(b"another way to the same")
    (folder / "model.safetensors").write_bytes(b"the same weights")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": WORDS}))
    (folder / "1_Pooling/config.json").write_text("{}")
    return folder


FEEDS = {"decoder": feed(3, 5), "scorer": {"x": normal(3, WIDTH)}}


def assert_like_original(session, folder, name):
    wanted = run(onnx.load(folder / f"{name}.onnx"), FEEDS[name])
    assert_same_values(wanted, session.run(None, FEEDS[name]))
