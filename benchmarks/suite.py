"""The models that check_models.py checks."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import models
import numpy as np
from models import MODELS, TOLERANCES, Feeds, Model, normal, words


@dataclass(frozen=True)
class Entry:
    title: str
    model: Model
    # The simulator runs it only when it is named.
    large: bool = False
    # Its results' shapes depend on its data.
    needs_session: bool = False
    # Its inputs named "past.*" are to be filled by running it.
    has_cache: bool = False
    # By its publisher, or else by ONNX Runtime's quantiser.
    quantized: bool = False

    @property
    def precisions(self) -> list[str]:
        """Narrowing moves values across thresholds, after which there is nothing to compare."""
        return ["f32"] if self.quantized or self.needs_session else list(TOLERANCES)

    @property
    def only_published(self) -> bool:
        return self.quantized and self.model.ready_onnx is not None


def _prompt(length: int, padding: int = 5) -> Feeds:
    mask = np.arange(length)[None] < length - padding
    return {"input_ids": words(1, length), "attention_mask": mask.astype(np.int64)}


def _caption(length: int = 77, used: int = 12) -> Feeds:
    """As CLIP's tokenizer gives it, padded with the token that ends it."""
    start, end = 49406, 49407
    ids = words(1, length)
    ids[:, 0], ids[:, used - 1 :] = start, end
    return _prompt(length, length - used) | {"input_ids": ids}


def _timm(name: str, side: int = 224) -> Model:
    return Model(None, "timm:create_model", lambda _: name, partial(models.image, side), ("logits",))


def _recurrent(cell: str, *state: str) -> Model:
    def inputs() -> Feeds:
        return {"tokens": words(35, 1), **normal(**dict.fromkeys(state, (2, 1, 650)))}

    outputs = ("logits", *(f"next_{name}" for name in state))
    return Model(None, "networks:RecurrentLanguageModel", lambda _: cell, inputs, outputs)


_TABLE_ROWS = [(20000, 7420, 3, 1543, 63, 976, 12973)[n % 7] for n in range(26)]


def _clicks(batch: int = 256, bag: int = 3) -> Feeds:
    rows = np.random.default_rng(0).integers(0, np.c_[_TABLE_ROWS], (batch, len(_TABLE_ROWS), bag))
    return {**normal(dense=(batch, 13)), "sparse": rows}


def _caches(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]


def _next_token(layers: int, heads: int, head: int, past: int = 127, padding: int = 5) -> Feeds:
    return {
        "input_ids": words(1, 1),
        "attention_mask": (np.arange(past + 1)[None] >= padding).astype(np.int64),
        "position_ids": np.array([[past - padding]]),
        **normal(**dict.fromkeys(_caches("past", layers), (1, heads, past, head))),
    }


_BERT_LARGE = replace(
    MODELS["bert"],
    repository="google-bert/bert-large-uncased",
    config=lambda t: t.BertConfig(
        hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
    ),
    inputs=partial(models.tokens, 384),
)
_DISTILGPT2 = Model(
    "distilbert/distilgpt2",
    "GPT2LMHeadModel",
    lambda t: t.GPT2Config(n_layer=6),
    partial(_prompt, 128),
    ("logits",),
    adapter="WithoutCache",
)
_LLAMA = Model(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "LlamaForCausalLM",
    lambda t: t.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
    partial(_next_token, 30, 3, 64),
    ("logits", *_caches("present", 30)),
    adapter="WithCache",
)
# All 32 layers are alike, and would take 27 GB in f32. decoding.py runs them all.
_VICUNA = Model(
    None,
    "LlamaForCausalLM",
    lambda t: t.LlamaConfig(num_hidden_layers=2),
    partial(_next_token, 2, 32, 128),
    ("logits", *_caches("present", 2)),
    adapter="WithCache",
)
_WHISPER_ENCODER = Model(
    "openai/whisper-tiny",
    "WhisperForConditionalGeneration",
    lambda t: t.WhisperConfig(),
    partial(normal, input_features=(1, 80, 3000)),
    ("last_hidden_state",),
    adapter="WhisperEncoder",
)
_WHISPER_DECODER = replace(
    _WHISPER_ENCODER,
    inputs=lambda: {**_prompt(32), **normal(audio=(1, 1500, 384))},
    outputs=("logits",),
    adapter="WhisperDecoder",
)
_VIT = Model(
    "google/vit-base-patch16-224",
    "ViTForImageClassification",
    lambda t: t.ViTConfig(num_labels=1000),
    partial(models.image, 224),
    ("logits",),
)
_UNET = Model(None, "networks:UNet", lambda _: (32, 64, 128, 256, 512), partial(models.image, 256), ("mask",))
_YOLO = Model(None, "networks:Yolo", lambda _: 80, partial(models.image, 640), ("boxes", "scores"))
_DLRM = Model(None, "networks:Dlrm", lambda _: _TABLE_ROWS, _clicks, ("logits", "probabilities"))
_CLIP_IMAGE = Model(
    None,
    "CLIPVisionModelWithProjection",
    lambda t: t.CLIPVisionConfig(),
    partial(models.image, 224),
    ("image_embeds",),
)
_CLIP_TEXT = Model(
    None, "CLIPTextModelWithProjection", lambda t: t.CLIPTextConfig(), _caption, ("text_embeds",)
)
_SCRFD = Model(
    None,
    "faces:Scrfd",
    lambda _: ((56, 3), (88, 4), (88, 2), (224, 3)),
    partial(models.image, 640),
    tuple(f"{kind}_{stride}" for kind in ("scores", "sides", "landmarks") for stride in (8, 16, 32)),
)
_ARCFACE = Model(
    None,
    "faces:arcface",
    lambda _: ((64, 3), (128, 4), (256, 14), (512, 3)),
    partial(models.image, 112),
    ("embedding",),
)
_DEFORMABLE_DETR = replace(
    MODELS["detr"],
    repository=None,
    architecture="DeformableDetrForObjectDetection",
    config=lambda t: t.DeformableDetrConfig(
        backbone_config=t.ResNetConfig(out_features=["stage2", "stage3", "stage4"]), num_labels=91
    ),
    adapter="DeformableDetr",
)
_TENSORFLOW_BERT = replace(MODELS["bert"], architecture="tensorflow_bert:export", by_tf2onnx=True)

SUITE = {
    "resnet50": Entry("ResNet-50 224²", MODELS["resnet50"]),
    "resnet50-int8": Entry("ResNet-50 int8", MODELS["resnet50"], quantized=True),
    "densenet121": Entry("DenseNet-121 224²", _timm("densenet121")),
    "inception-v3": Entry("Inception v3 299²", _timm("inception_v3", 299)),
    "inception-v4": Entry("Inception v4 299²", _timm("inception_v4", 299), large=True),
    "resnext50": Entry("ResNeXt-50 32×4d 224²", _timm("resnext50_32x4d")),
    "mobilenet-v3": Entry("MobileNetV3-Large 224²", _timm("mobilenetv3_large_100")),
    "nasnet": Entry("NASNet-A Large 331²", _timm("nasnetalarge", 331), large=True),
    "dpn92": Entry("DPN-92 224²", _timm("dpn92")),
    "unet": Entry("U-Net 256²", _UNET),
    "yolo": Entry("YOLOv8n 640²", _YOLO),
    "yolo-nms": Entry(
        "YOLOv8n with NMS",
        replace(_YOLO, outputs=("boxes", "scores", "classes"), adapter="WithSuppression"),
        needs_session=True,
    ),
    "detr": Entry("DETR 256²", MODELS["detr"]),
    "deformable-detr": Entry("Deformable DETR 256²", _DEFORMABLE_DETR),
    "scrfd": Entry("SCRFD-10G 640²", _SCRFD),
    "arcface": Entry("ArcFace ResNet-50 112²", _ARCFACE),
    "vit": Entry("ViT-B/16 224²", _VIT),
    "clip-image": Entry("CLIP ViT-B/32, image 224²", _CLIP_IMAGE),
    "clip-text": Entry("CLIP ViT-B/32, text 1×77", _CLIP_TEXT),
    "dlrm": Entry("DLRM, batch 256", _DLRM),
    "gru": Entry("GRU language model, 35 steps", _recurrent("GRU", "hidden")),
    "lstm": Entry("LSTM language model, 35 steps", _recurrent("LSTM", "hidden", "cell")),
    "minilm": Entry("MiniLM-L6 1×128", MODELS["minilm"]),
    "minilm-int8": Entry(
        "MiniLM-L6 int8", replace(MODELS["minilm"], ready_onnx="onnx/model_quantized.onnx"), quantized=True
    ),
    "bert": Entry("BERT-base 1×128", MODELS["bert"]),
    "bert-tensorflow": Entry("BERT-base from TensorFlow 1×128", _TENSORFLOW_BERT),
    "bert-large": Entry("BERT-large 1×384", _BERT_LARGE, large=True),
    "distilgpt2": Entry("DistilGPT-2 1×128", _DISTILGPT2),
    "llama": Entry("Llama (SmolLM2-135M), 127 cached", _LLAMA, has_cache=True),
    "vicuna": Entry("Vicuna-7B's shape, 2 layers, 127 cached", _VICUNA, large=True, has_cache=True),
    "whisper-encoder": Entry("Whisper-tiny encoder", _WHISPER_ENCODER),
    "whisper-decoder": Entry("Whisper-tiny decoder, 32 tokens", _WHISPER_DECODER),
}


def onnx_file(name: str, folder: Path, exporter: str, random_weights: bool) -> Path:
    """Downloads, exports or quantises the model, unless the folder already has it."""
    entry = SUITE[name]
    fetch = partial(
        models.onnx_file, name, exporter=exporter, random_weights=random_weights, model=entry.model
    )
    if not entry.quantized or entry.only_published:
        return fetch(folder)
    from quantized import quantize

    path = folder / "quantized" / fetch(folder).name
    if not path.exists():
        with models.appearing_whole(path) as unfinished:
            quantize(fetch(folder), unfinished, entry.model.inputs())
    return path
