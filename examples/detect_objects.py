"""Finds the objects in a picture with DETR, and draws a labelled box round each.

    pip install ".[models]"
    python examples/detect_objects.py picture.jpg -o boxes.png

The model comes from the Hugging Face hub. Without a GPU its kernels are simulated, so try --size 256.
"""

import argparse
import colorsys
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from transformers import DetrForObjectDetection

import stridewise as sw

MODEL = "facebook/detr-resnet-50"
# Of ImageNet's pictures, on which the backbone was trained.
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
LONGEST_SIDE = 1333


class Detection(NamedTuple):
    label: int
    score: float
    # Left, top, right and bottom, in the picture's pixels.
    box: np.ndarray


class Detector(torch.nn.Module):
    """DETR with a tuple for its result, which is what the exporter needs."""

    def __init__(self) -> None:
        super().__init__()
        self.detr = DetrForObjectDetection.from_pretrained(MODEL)

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        result = self.detr(pixels)
        return result.logits, result.pred_boxes


def prepare(picture: Image.Image, shorter_side: int) -> np.ndarray:
    scale = min(shorter_side / min(picture.size), LONGEST_SIDE / max(picture.size))
    resized = picture.resize([max(round(side * scale), 1) for side in picture.size], Image.BILINEAR)
    pixels = (np.asarray(resized, np.float32) / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


def compile_for(detector: Detector, pixels: np.ndarray, precision: str | None) -> sw.Program:
    exported = torch.onnx.export(
        detector,
        (torch.from_numpy(pixels),),
        input_names=["pixels"],
        output_names=["logits", "boxes"],
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    return sw.compile(exported.model_proto, precision=precision)


def decode(logits: np.ndarray, boxes: np.ndarray, picture: Image.Image) -> list[Detection]:
    """One detection for each of DETR's 100 queries, most of which find nothing."""
    odds = np.exp(logits[0] - logits[0].max(-1, keepdims=True))
    # The last class is "no object".
    scores = (odds / odds.sum(-1, keepdims=True))[:, :-1]
    centres, sizes = boxes[0, :, :2], boxes[0, :, 2:]
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2]).clip(0, 1) * (picture.size * 2)
    return [Detection(int(row.argmax()), float(row.max()), box) for row, box in zip(scores, corners)]


def draw(picture: Image.Image, detections: list[Detection], names: dict[int, str]) -> None:
    pen, line = ImageDraw.Draw(picture), max(max(picture.size) // 300, 2)
    font = ImageFont.load_default(7 * line)
    # Steps of the golden ratio keep neighbouring classes far apart in hue.
    hues = [found.label * 0.618 % 1 for found in detections]
    colours = [tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.55, 1)) for hue in hues]
    for found, colour in zip(detections, colours):
        pen.rectangle(found.box.tolist(), outline=colour, width=line)
    for found, colour in zip(detections, colours):
        text = f" {names[found.label]} {found.score:.0%} "
        width = pen.textlength(text, font)
        left, top = min(found.box[0], picture.width - width), max(found.box[1] - 9 * line, 0)
        pen.rectangle((left, top, left + width, top + 9 * line), fill=colour)
        pen.text((left, top + 4.5 * line), text, "black", font, anchor="lm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("picture", help="a file in any format that Pillow reads")
    parser.add_argument("-o", "--output", default="boxes.png", help="where to draw (default: boxes.png)")
    parser.add_argument("--size", type=int, default=800, help="the shorter side for DETR (default: 800)")
    parser.add_argument("--threshold", type=float, default=0.9, help="the least score (default: 0.9)")
    parser.add_argument("--precision", choices=("f16", "bf16", "tf32"), help="faster than f32, the default")
    parser.add_argument("--check", action="store_true", help="print how far the boxes are from PyTorch's")
    arguments = parser.parse_args()
    try:
        picture = ImageOps.exif_transpose(Image.open(arguments.picture)).convert("RGB")
    except OSError as error:
        parser.error(f"cannot read the picture: {error}")

    detector = Detector().eval().requires_grad_(False)
    pixels = prepare(picture, arguments.size)
    outputs = compile_for(detector, pixels, arguments.precision).run({"pixels": pixels})
    queries = decode(outputs["logits"], outputs["boxes"], picture)

    names = detector.detr.config.id2label
    found = sorted((each for each in queries if each.score >= arguments.threshold), key=lambda x: -x.score)
    for each in found:
        print(f"{each.score:.3f}  {names[each.label]:<14} {each.box.round().astype(int).tolist()}")
    draw(picture, found, names)
    picture.save(arguments.output)
    print(f"Objects found: {len(found)}. Wrote {arguments.output}.")

    if arguments.check:
        expected = decode(*(x.numpy() for x in detector(torch.from_numpy(pixels))), picture)
        pixels_off = max(np.abs(ours.box - theirs.box).max() for ours, theirs in zip(queries, expected))
        scores_off = max(abs(ours.score - theirs.score) for ours, theirs in zip(queries, expected))
        print(f"Furthest from PyTorch in any query: {pixels_off:.2g} pixels, {scores_off:.2g} in score.")


if __name__ == "__main__":
    main()
