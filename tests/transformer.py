"""A small BERT, spelled as exporters spell it, with dynamic batch and length."""

import numpy as np

from tests.graphs import normal, parse

WIDTH, HEADS, LAYERS, WORDS = 32, 4, 2, 50

_LAYER = """
    q#a = MatMul(h#, wq#)  q#b = Add(q#a, bias)  q#c = Reshape(q#b, heads)
    k#a = MatMul(h#, wk#)  k#c = Reshape(k#a, heads)
    v#a = MatMul(h#, wv#)  v#c = Reshape(v#a, heads)
    q# = Transpose<perm=[0,2,1,3]>(q#c)  k# = Transpose<perm=[0,2,3,1]>(k#c)
    v# = Transpose<perm=[0,2,1,3]>(v#c)
    s#a = MatMul(q#, k#)  s#b = Mul(s#a, scale)  s#c = Add(s#b, blocked)  s# = Softmax(s#c)
    m#a = MatMul(s#, v#)  m#b = Transpose<perm=[0,2,1,3]>(m#a)  m# = Reshape(m#b, joined)
    o#a = MatMul(m#, wo#)  o#b = Add(o#a, h#)  o# = LayerNormalization(o#b, gain, bias)
    f#a = MatMul(o#, up#)  f#b = Gelu(f#a)  f#c = MatMul(f#b, down#)  f# = Add(f#c, o#)
    h@ = LayerNormalization(f#, gain, bias)
"""


def transformer():
    layers = (_LAYER.replace("#", str(i)).replace("@", str(i + 1)) for i in range(LAYERS))
    text = f"""g (int64[batch, length] ids, float[batch, length] mask)
        => (float[batch, length, {WIDTH}] y) {{
        h0 = Gather(words, ids)
        wide = Unsqueeze(mask, axes)  masked = Sub(one, wide)  blocked = Mul(masked, low)
        {"".join(layers)}
        y = Tanh(h{LAYERS}) }}"""
    shapes = dict.fromkeys(("wq", "wk", "wv", "wo"), (WIDTH, WIDTH))
    shapes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    named = [(f"{name}{i}", shape) for i in range(LAYERS) for name, shape in shapes.items()]
    return parse(
        text,
        opset=20,
        **{name: normal(*shape, seed=seed) / 6 for seed, (name, shape) in enumerate(named)},
        words=normal(WORDS, WIDTH, seed=100),
        gain=1 + normal(WIDTH, seed=101) / 8,
        bias=normal(WIDTH, seed=102) / 8,
        heads=[0, 0, HEADS, WIDTH // HEADS],
        joined=[0, 0, WIDTH],
        axes=[1, 2],
        one=np.float32(1),
        low=np.float32(-10_000),
        scale=np.float32((WIDTH // HEADS) ** -0.5),
    )


def sentences(batch, length):
    """Inputs whose first sentence ends in padding."""
    mask = np.ones((batch, length), np.float32)
    mask[0, 1 + length // 2 :] = 0
    return {"ids": np.random.default_rng(length).integers(0, WORDS, mask.shape), "mask": mask}
