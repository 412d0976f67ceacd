"""Figures that others published. None was measured with this package.

They are from the methods' own papers and repositories, and DiGeo's from later papers' tables.
"""

from rarebox.evaluation.protocols.voc import SHOTS

# Methods that `--method` can run go by that name. `tfa` is TFA with the cosine classifier.
PROTOCOLS = {
    "tfa": "one run, on the shots of seed 0",
    "retentive": "compared by its authors with TFA's run on seed 0",
    "digeo": "compared by its authors with TFA's run on seed 0",
    "defrcn": "the mean over ten seeds, by its authors' own recipe",
    "NIFF": "base and novel classes together; its seeds are not confirmed",
    "DE-ViT": "on DINOv2-L; its seeds are not confirmed",
    "FSOD-VFM": "on its own shots, and detects novel classes only",
}
VOC_SPLIT_1_NOVEL_AP50 = {
    "tfa": (39.8, 36.1, 44.7, 55.7, 56.0),
    "retentive": (42.4, 45.8, 45.9, 53.7, 56.1),
    "digeo": (37.9, 39.4, 48.5, 58.6, 61.5),
    "defrcn": (40.2, 53.6, 58.2, 63.6, 66.5),
    "NIFF": (62.8, 67.2, 68.0, 70.3, 68.8),
    "FSOD-VFM": (77.5, 82.3, 83.0, 85.8, 85.8),
}
VOC_MEANS = {
    "tfa": {"nAP50": 39.9, "AP50": 69.5},
    "retentive": {"nAP50": 41.1, "AP50": 71.5},
    "digeo": {"nAP50": 43.9, "AP50": 71.9},
    "defrcn": {"nAP50": 49.4},
    "NIFF": {"nAP50": 59.4, "AP50": 75.1},
    "DE-ViT": {"nAP50": 60.2},
    "FSOD-VFM": {"nAP50": 77.5},
}
COCO_10_AND_30_SHOTS = {
    "tfa": {"nAP": (10.0, 13.7), "AP": (28.7, 30.3)},
    "retentive": {"nAP": (10.5, 13.8), "AP": (32.1, 32.9)},
    "digeo": {"nAP": (10.3, 14.2), "AP": (32.0, 33.1)},
    "defrcn": {"nAP": (16.8, 21.2)},
    "NIFF": {"nAP": (18.8, 20.9), "AP": (34.0, 34.5)},
    "DE-ViT": {"nAP": (34.0, 34.0)},
    "FSOD-VFM": {"nAP": (44.0, 45.8)},
}


def published(protocol: str, split: int | None, shots: int | None) -> dict[str, dict[str, float]]:
    """Return figures by method. VOC with neither split nor shots stands for the mean over all fifteen settings."""
    if protocol == "voc" and split is None:
        return VOC_MEANS
    if protocol == "voc" and split == 1 and shots in SHOTS:
        return {method: {"nAP50": row[SHOTS.index(shots)]} for method, row in VOC_SPLIT_1_NOVEL_AP50.items()}
    if protocol == "coco" and shots in (10, 30):
        column = (10, 30).index(shots)
        return {
            method: {key: pair[column] for key, pair in row.items()} for method, row in COCO_10_AND_30_SHOTS.items()
        }
    return {}
