"""Finds objects with an exported model, using only onnxruntime, NumPy and Pillow. Copy it into your own project.

minidl export --weights runs/train --format onnx --nms --out model.onnx
python examples/run_onnx.py model.onnx photo.jpg
"""

import argparse
import json

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

GREY = (128, 128, 128)


def detect(session: onnxruntime.InferenceSession, image: Image.Image) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Boxes as (count, 4), which are x1, y1, x2, y2 in pixels of the RGB image; their scores; and their labels."""
    _, _, height, width = session.get_inputs()[0].shape
    input_size = np.array([width, height])
    image_size = np.array(image.size)
    scale = input_size / image_size
    if session.get_modelmeta().custom_metadata_map["resize"] == "letterbox":
        scale = scale.min()
    resized_size = np.maximum((image_size * scale).round(), 1).astype(int)
    corner = (input_size - resized_size) // 2

    canvas = Image.new("RGB", (width, height), GREY)
    resized = image.resize(resized_size.tolist(), Image.Resampling.BILINEAR, reducing_gap=3)
    canvas.paste(resized, corner.tolist())
    batch = np.asarray(canvas, np.float32).transpose(2, 0, 1)[None] / 255
    boxes, scores, labels = session.run(["boxes", "scores", "labels"], {"images": batch})

    corners = (boxes.reshape(-1, 2, 2) - corner) * (image_size / resized_size)
    corners = corners.clip(0, image_size)
    inside = (corners[:, 1] > corners[:, 0]).all(axis=1)  # and not wholly on the grey bars
    return corners.reshape(-1, 4)[inside], scores[inside], labels[inside]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an ONNX file that was exported with --nms")
    parser.add_argument("images", nargs="+")
    args = parser.parse_args()

    session = onnxruntime.InferenceSession(args.model)
    if "labels" not in [output.name for output in session.get_outputs()]:
        parser.error(f"{args.model} has no NMS inside: export it with --nms")
    names = json.loads(session.get_modelmeta().custom_metadata_map["names"])
    for path in args.images:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
        for box, score, label in zip(*detect(session, image), strict=True):
            x1, y1, x2, y2 = box
            print(f"{path}: {names[label]} {score:.2f} at {x1:.0f} {y1:.0f} {x2:.0f} {y2:.0f}")


if __name__ == "__main__":
    main()
