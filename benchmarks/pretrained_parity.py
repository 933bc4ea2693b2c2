"""How often our top-1 class is timm's, through our own decoding, resizing and weight loading.

python benchmarks/pretrained_parity.py DATA
"""

import csv
import os
import pathlib
import sys

MODELS = ("resnet18.a1_in1k", "resnet50.a1_in1k")
_BATCH = 10


def agreement(data: pathlib.Path, timm_name: str, batches: int = -1) -> tuple[int, int]:
    """Returns on how many images the two agree, and how many were tried."""
    from kcv_train import Config
    from kcv_train.config import PREPROCESSING
    from kcv_train.data.pipeline.batches import Pipeline
    from kcv_train.data.splits.opening import find_splits
    from kcv_train.models import creation

    with open(data / "reference" / "timm_top1.csv", newline="") as file:
        reference = {row["file_name"]: int(row[timm_name]) for row in csv.DictReader(file)}
    model, note = creation.from_hub(f"hf://timm/{timm_name}")
    config = Config(
        data=str(data / "imagenet_sample"), **{name: note[name] for name in PREPROCESSING}
    )
    (split,) = find_splits(config).values()
    ours = []
    for images, _, _ in Pipeline(split, config, _BATCH).evaluation().take(batches):
        ours += model.predict_on_batch(images.numpy().astype("float32")).argmax(1).tolist()
    files = [os.path.basename(split.store.describe(record)) for record in split.records]
    same = [top == reference[name] for top, name in zip(ours, files, strict=False)]
    return sum(same), len(same)


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in MODELS:
        agreed, tried = agreement(pathlib.Path(sys.argv[1]), name)
        print(f"{name}: {agreed} of {tried}, {agreed / tried:.1%}", flush=True)
