"""Times the input pipeline beside its peers, on the same JPEGs and the same cores.

python benchmarks/input_pipeline.py JPEG_FOLDER --torch_python /path/to/venv/bin/python
"""

import argparse
import pathlib
import subprocess
import sys
from typing import Any

import stored_jpegs
import turns
from contenders import GLUON_AREA, GLUON_JITTER
from turns import Entry

_TORCH = ("timm", "torchvision", "torchvision on tensors", "torchvision, no antialiasing")
_KERAS_CV = ("KerasCV", "KerasCV, image by image")
_PLAIN = {"horizontal_flip": False, "randaugment_rounds": 0, "cutmix_alpha": 0}
_RATIOS = [
    ("kcv_train", _TORCH),
    ("kcv_train", _KERAS_CV),
    ("kcv_train", ("Keras's layers",)),
    ("antialiased", _TORCH[:3]),
    ("antialiased, on JAX", _TORCH[:3]),
    ("from folders", ("kcv_train",)),
    ("from RecordIO", ("kcv_train",)),
    ("from pack", _TORCH),
    ("from the cache", _TORCH),
    ("host side", ("crop and resize alone",)),
    ("kcv_train", ("on one core",)),
    ("decoding alone", _KERAS_CV),
    ("decoding alone", _TORCH),
]

Entries = dict[str, Entry]


def _ours(data: str, cores: int | None = None, **settings: Any) -> Entry:
    return Entry("ours.pipeline", {"data": data, **settings}, cores=cores)


def _torch_peers(python: str, **arguments: Any) -> Entries:
    ways = [{"tensors": False}, {"tensors": True}, {"tensors": True, "antialias": False}]
    peers = {
        name: Entry("peers_torch.torchvision", way | arguments, python)
        for name, way in zip(_TORCH[1:], ways, strict=True)
    }
    timm = {} if "gluon" in arguments else {"timm": Entry("peers_torch.timm", arguments, python)}
    return timm | peers


def imagenet(jpegs: list[pathlib.Path], work: pathlib.Path, options: Any) -> Entries:
    folders = stored_jpegs.as_folders(jpegs, work / "folders")
    records, packed = stored_jpegs.as_tfrecords(jpegs, work / "records"), str(work / "packed")
    pack = [sys.executable, "-m", "kcv_train", "pack", records, "--output", packed]
    subprocess.run([*pack, "--max_side", "256"], check=True, stdout=sys.stderr)
    data, keras_cv = {"data": records}, options.keras_cv_python
    return {
        "from folders": _ours(folders),
        "from RecordIO": _ours(stored_jpegs.as_recordio(jpegs, work / "train.rec")),
        "on one core": _ours(records, cores=1),
        "kcv_train": _ours(records),
        **_torch_peers(options.torch_python, data=folders),
        "antialiased": _ours(records, antialias=True),
        "antialiased, on JAX": _ours(records, antialias=True, on_jax=True),
        "from pack": _ours(packed),
        "from the cache": _ours(records, cache="ram"),
        "KerasCV": Entry("peers_tensorflow.keras_cv", data, keras_cv),
        _KERAS_CV[1]: Entry("peers_tensorflow.keras_cv", {**data, "per_image": True}, keras_cv),
        "Keras's layers": Entry("peers_tensorflow.keras_layers", data),
        "host side": _ours(records, deferred=True),
        "crop and resize alone": _ours(records, None, **_PLAIN),
        "decoding alone": Entry("peers_tensorflow.decode_only", data),
    }


def gluon(jpegs: list[pathlib.Path], work: pathlib.Path, options: Any) -> Entries:
    folders = stored_jpegs.as_folders(jpegs, work / "folders")
    crop = {"crop_style": "torchvision", "crop_area": GLUON_AREA}
    settings = {**_PLAIN, **crop, "horizontal_flip": True, "color_jitter": GLUON_JITTER}
    return {
        "kcv_train": _ours(folders, None, **settings, antialias=False),
        **_torch_peers(options.torch_python, data=folders, gluon=True),
        "antialiased": _ours(folders, None, **settings, antialias=True),
        "crop and resize alone": _ours(folders, None, **{**_PLAIN, **crop}, antialias=False),
    }


def phone(jpegs: list[pathlib.Path], work: pathlib.Path, options: Any) -> Entries:
    """Batches are small, so that a turn holds several."""
    photos = stored_jpegs.phone_photos(jpegs, work / "photos", 8)
    print(f"The photos have {sum(p.stat().st_size for p in photos) / 8e6:.1f} MB on average.")
    folders = stored_jpegs.as_folders(photos * 125, work / "folders")
    peers = _torch_peers(options.torch_python, data=folders, batch_size=8)
    del peers[_TORCH[3]]  # No one shrinks by 13 without antialiasing.
    least = Entry("peers_tensorflow.decode_smallest", {"data": folders, "batch_size": 8})
    return {"kcv_train": _ours(folders, batch_size=8), **peers, "decoding alone": least}


def main() -> None:
    cases = {case.__name__: case for case in (imagenet, gluon, phone)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=pathlib.Path, help="A folder of JPEGs, at any depth.")
    parser.add_argument("--torch_python", default=sys.executable, help="Has timm and torchvision.")
    parser.add_argument("--keras_cv_python", default=sys.executable, help="Has KerasCV.")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--only", nargs="+", help="Names of contenders; all if not given.")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=1.5, help="Least length of a turn.")
    options = parser.parse_args()
    for case in options.cases:
        print(f"\n## {case}", flush=True)
        with stored_jpegs.workspace() as work:
            entries = cases[case](stored_jpegs.find(options.images, 2000), work, options)
            entries = {name: entries[name] for name in entries if name in (options.only or entries)}
            turns.compare(turns.race(entries, options.rounds, options.seconds), _RATIOS)


if __name__ == "__main__":
    main()
