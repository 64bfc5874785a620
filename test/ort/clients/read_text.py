"""RapidOCR's detector, classifier and recogniser, on a small picture of two lines."""

import cv2
import numpy as np
from rapidocr import RapidOCR


def main():
    picture = np.full((96, 192, 3), 255, np.uint8)
    for text, baseline in ("Stride 42", 35), ("wise", 80):
        cv2.putText(picture, text, (10, baseline), cv2.FONT_HERSHEY_SIMPLEX, 1, (0, 0, 0), 2)
    found = RapidOCR(params={"Det.limit_side_len": 96})(picture)
    assert len(found.txts) == 2, found.txts
    return {"texts": np.array(found.txts), "boxes": found.boxes, "scores": np.array(found.scores)}
