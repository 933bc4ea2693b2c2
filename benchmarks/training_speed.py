"""Times whole training steps on a CPU, data included, beside timm and a bare `fit()`.

python benchmarks/training_speed.py JPEG_FOLDER --torch_python /path/to/venv/bin/python
"""

import argparse
import pathlib
import sys

import stored_jpegs
import turns
from turns import Entry

#: timm's name -> ours, the side and the batch size.
_MODELS = {"resnet18": ("ResNet18", 160, 32), "resnet50": ("ResNet50_v1b", 224, 16)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=pathlib.Path, help="A folder of JPEGs, at any depth.")
    parser.add_argument("--torch_python", default=sys.executable, help="Has timm.")
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=list(_MODELS))
    parser.add_argument("--precision", choices=("float32", "mixed_bfloat16"), default="float32")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=4.0, help="Least length of a turn.")
    options = parser.parse_args()
    with stored_jpegs.workspace() as work:
        # An epoch outlasts the race, so no turn includes a validation.
        data = stored_jpegs.as_folders(stored_jpegs.find(options.images, 8000), work / "folders")
        for theirs in options.models:
            name, side, batch_size = _MODELS[theirs]
            print(f"\n## {name} at {side} px, batches of {batch_size}", flush=True)
            job = {"data": data, "model_name": name, "side": side, "batch_size": batch_size}
            job["precision"] = options.precision
            timm = {**job, "model_name": theirs}
            entries = {
                "timm": Entry("peers_torch.timm_training", timm, options.torch_python),
                "kcv_train": Entry("ours.runner", job),
                "bare fit(), fused": Entry("ours.bare_fit", {**job, "fused": True}),
                "bare fit()": Entry("ours.bare_fit", job),
            }
            medians = turns.race(entries, options.rounds, options.seconds)
            turns.compare(
                medians, [("kcv_train", (name,)) for name in entries if name != "kcv_train"]
            )


if __name__ == "__main__":
    main()
