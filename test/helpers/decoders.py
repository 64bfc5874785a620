"""One small decoder in each form that exporters publish, and what it must generate."""

import functools
import json
import lzma
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

VOCABULARY, WIDTH, HEADS, HEAD, POSITIONS, LAYERS = 48, 32, 4, 8, 400, 2
KEY_HEADS = 2
WORDS = [
    "<start>",
    "<end>",
    "<user>",
    "<answer>",
    "?",
    "<",
    ">",
    "end",
    *(f"w{n}" for n in range(VOCABULARY - 8)),
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<answer>' if m.role == 'assistant' else '<user>' }}"
    "{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<answer>{% endif %}"
)


@functools.cache
def weights():
    random = np.random.RandomState(0)  # NumPy promises that this stream stays as it is.
    shapes = {"words": (VOCABULARY, WIDTH), "places": (POSITIONS, WIDTH), "head": (WIDTH, VOCABULARY)}
    for n in range(LAYERS):
        shapes |= {
            f"{x}{n}": (WIDTH, WIDTH if x in ("wq", "wo") else KEY_HEADS * HEAD)
            for x in ("wq", "wk", "wv", "wo")
        }
    return {
        name: (random.standard_normal(shape) * (0.25 if shape[0] == WIDTH else 1)).astype(np.float32)
        for name, shape in shapes.items()
    }


def logits(ids):
    """For the token after these, in f64 and with no cache."""
    w = {name: x.astype(np.float64) for name, x in weights().items()}
    x = w["words"][ids] + w["places"][: len(ids)]
    for n in range(LAYERS):
        q, k, v = ((x @ w[f"w{name}{n}"]).reshape(len(ids), -1, HEAD).swapaxes(0, 1) for name in "qkv")
        k, v = (np.repeat(each, HEADS // KEY_HEADS, 0) for each in (k, v))
        scores = np.where(np.tri(len(ids), dtype=bool), q @ k.swapaxes(1, 2) / HEAD**0.5, -np.inf)
        chances = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = chances / chances.sum(-1, keepdims=True) @ v
        x = x + mixed.swapaxes(0, 1).reshape(len(ids), WIDTH) @ w[f"wo{n}"]
    return x[-1] @ w["head"]


def greedy(ids, count):
    text = list(ids)
    for _ in range(count):
        text.append(int(logits(text).argmax()))
    return text[len(ids) :]


def _split(name):
    return f"{name}r = Reshape({name}, by_head) {name}h = Transpose<perm = [0, 2, 1, 3]>({name}r)"


def _by_hand(is_masked=True):
    """Attends to `keys` and `values`."""
    repeated = "".join(
        f"{x}u = Unsqueeze({x}, two) {x}e = Expand({x}u, twice) {x}a = Reshape({x}e, all_heads) "
        for x in ("keys@", "values@")
    )
    masked = "Where(visible, scaled@, least)" if is_masked else "Identity(scaled@)"
    return f"""{_split("q@")} {repeated} kt@ = Transpose<perm = [0, 1, 3, 2]>(keys@a)
        scores@ = MatMul(q@h, kt@) scaled@ = Mul(scores@, scale) masked@ = {masked} p@ = Softmax(masked@)
        o@ = MatMul(p@, values@a) ot@ = Transpose<perm = [0, 2, 1, 3]>(o@) mixed@ = Reshape(ot@, joined)"""


_NEW = f"{_split('k@')} {_split('v@')}"
_APPENDED = f"{_NEW} keys@ = Concat<axis = 2>(past_k@, k@h) values@ = Concat<axis = -2>(past_v@, v@h)"
_SCATTERED = f"""{_NEW} keys@ = TensorScatter(past_k@, k@h, write_indices)
    values@ = TensorScatter(past_v@, v@h, write_indices)"""
_HEADS = f"q_num_heads = {HEADS}, kv_num_heads = {KEY_HEADS}"
_ATTENTIONS = {
    "concat": f"{_APPENDED} {_by_hand()}",
    "attention": f"""mixed@, keys@, values@ = Attention<{_HEADS}, is_causal = 1>(
        q@, k@, v@, "", past_k@, past_v@)""",
    "grouped": f"""mixed@, keys@, values@ = com.microsoft.GroupQueryAttention<num_heads = {HEADS},
        kv_num_heads = {KEY_HEADS}>(q@, k@, v@, past_k@, past_v@, last32, total32)""",
    "scatter": f"""{_SCATTERED} {_split("q@")}
        o@ = Attention<is_causal = 1>(q@h, keys@, values@, "", "", "", nonpad_kv_seqlen)
        ot@ = Transpose<perm = [0, 2, 1, 3]>(o@) mixed@ = Reshape(ot@, joined)""",
    "masked": f"{_SCATTERED} {_by_hand()}",
    "stacked": f"""past_k@ = Gather(past@, zero) past_v@ = Gather(past@, one) {_APPENDED} {_by_hand()}
        ks@ = Unsqueeze(keys@, first) vs@ = Unsqueeze(values@, first) both@ = Concat<axis = 0>(ks@, vs@)""",
    # The branches of a merged model. The second was traced with one token, and so lost its mask.
    "first": f"{_NEW} keys@ = Identity(k@h) values@ = Identity(v@h) {_by_hand()}",
    "later": f"{_APPENDED} {_by_hand(is_masked=False)}",
}
FORMS = ["concat", "attention", "grouped", "scatter", "stacked", "merged"]

_COMMON = """
    sizes = Shape(attention_mask) total = Gather(sizes, one) total32 = Cast<to = 6>(total)
    counted = ReduceSum(attention_mask, second) last = Sub(counted, one) last32 = Cast<to = 6>(last)
    every = Range(zero, total, one) own = Unsqueeze(position_ids, around) visible = LessOrEqual(every, own)
    embedded = Gather(words, input_ids) placed = Gather(places, position_ids) x0 = Add(embedded, placed)"""
_CONSTANTS = {
    "zero": 0,
    "one": 1,
    "first": [0],
    "second": [1],
    "two": [2],
    "around": [1, 3],
    "by_head": [0, 0, -1, HEAD],
    "twice": [1, 1, HEADS // KEY_HEADS, 1, 1],
    "all_heads": [0, HEADS, -1, HEAD],
    "joined": [0, 0, WIDTH],
    "scale": np.float32(HEAD**-0.5),
    "least": np.finfo(np.float32).min,
}


def _layers(form):
    layer = f"""q@ = MatMul(x@, wq@) k@ = MatMul(x@, wk@) v@ = MatMul(x@, wv@) {_ATTENTIONS[form]}
        out@ = MatMul(mixed@, wo@) x# = Add(x@, out@)"""
    layers = (layer.replace("@", str(n)).replace("#", str(n + 1)) for n in range(LAYERS))
    return f"{_COMMON} {' '.join(layers)} scored = MatMul(x{LAYERS}, head)"


def text(form):
    """In ONNX's syntax, from the graph's inputs on."""
    is_fixed = form in ("scatter", "masked")
    past, whole = (POSITIONS, POSITIONS) if is_fixed else ("past", "total")
    shape = f"[{'2, ' * (form == 'stacked')}batch, {KEY_HEADS}, {{}}, {HEAD}]"
    names = {"past": "both"} if form == "stacked" else {"past_k": "keys", "past_v": "values"}
    caches = {f"{a}{n}": f"{b}{n}" for n in range(LAYERS) for a, b in names.items()}
    inputs = [
        "int64[batch, new] input_ids",
        f"int64[batch, {POSITIONS if form == 'masked' else 'total'}] attention_mask",
        "int64[batch, new] position_ids",
    ]
    inputs += [f"float{shape.format(past)} {name}" for name in caches]
    inputs += ["int64[batch] write_indices", "int64[batch] nonpad_kv_seqlen"] * is_fixed
    inputs += ["bool[1] use_cache_branch"] * (form == "merged")
    types = [f"float[batch, new, {VOCABULARY}]", *[f"float{shape.format(whole)}"] * len(caches)]
    inner, outer = ["scored", *caches.values()], ["logits", *(f"new_{name}" for name in caches.values())]

    def declared(names):
        return ", ".join(f"{kind} {name}" for kind, name in zip(types, names))

    if form == "merged":
        branches = (f"b () => ({declared(inner)}) {{ {_layers(each)} }}" for each in ("later", "first"))
        body = "{} = If<then_branch = {}, else_branch = {}>(use_cache_branch)".format(
            ", ".join(outer), *branches
        )
    else:
        body = _layers(form) + "".join(f" {a} = Identity({b})" for a, b in zip(outer, inner))
    return f"({', '.join(inputs)}) => ({declared(outer)}) {{ {body} }}"


def parse(graph, **replaced):
    header = '<ir_version: 11, opset_import: ["": 24, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} decoder {graph}")
    arrays = _CONSTANTS | weights() | replaced
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items())
    return model


def released(name="generator"):
    """The grouped form as a release saved it, for gfx942 and 32 tokens. So the weights must never change."""
    return lzma.decompress((Path(__file__).parents[1] / f"runtime/{name}.swx.xz").read_bytes())


def write_folder(folder, form="grouped"):
    """As Optimum leaves it."""
    import tokenizers

    folder.mkdir()
    onnx.save(parse(text(form)), folder / "model.onnx")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[:4])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {"max_position_embeddings": POSITIONS},
        "generation_config.json": {"eos_token_id": 1},
        "tokenizer_config.json": {
            "bos_token": WORDS[0],
            "eos_token": {"content": WORDS[1]},
            "chat_template": TEMPLATE,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
