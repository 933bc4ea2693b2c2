"""Measures what the DINOv2 probe, as a teacher, adds to ResNet-18.

    python benchmarks/distillation.py DATA/flowers [--per_class 40 200] [--runs alone offline]

Of the 1,000 training photos, those beyond `per_class` lose their labels. Scores are of the last
epoch, so the validation photos choose nothing.
"""

import argparse
import logging
import pathlib
import tempfile
import time

import flowers

import kcv_train


def compare(args: argparse.Namespace, per_class: int, scratch: pathlib.Path) -> None:
    data = flowers.as_folders(args.flowers, scratch / "labelled", per_class)
    more = flowers.unlabelled(args.flowers, scratch / "unlabelled", per_class)
    teacher = kcv_train.train(data=data, run_dir=scratch / "teacher", epochs=1, report=False)
    print(f"{5 * per_class} labelled. Teacher: {teacher.history['val_accuracy'][-1]:.1%}")
    student = {"pretrained": "hf://timm/resnet18.a1_in1k", "image_size": args.image_size}
    for name in args.runs:
        taught = {"teacher": teacher, "unlabeled_data": more, "teacher_mode": name}
        for seed in args.seeds:
            start = time.perf_counter()
            top1 = kcv_train.train(
                **student | ({} if name == "alone" else taught),
                data=data,
                epochs=args.epochs,
                seed=seed,
                run_dir=scratch / f"{name}{seed}",
                report=False,
            ).history["val_accuracy"][-1]
            print(f"{name}, seed {seed}: {top1:.1%} in {time.perf_counter() - start:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flowers", type=pathlib.Path)
    parser.add_argument("--image_size", type=int, default=96)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--per_class", type=int, nargs="+", default=[40, 200])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    kinds = ["alone", "offline", "online"]
    parser.add_argument("--runs", nargs="+", choices=kinds, default=kinds)
    args = parser.parse_args()
    logging.getLogger("kcv_train").setLevel("WARNING")
    logging.getLogger("kcv_train.results").setLevel("ERROR")
    for count in args.per_class:
        with tempfile.TemporaryDirectory() as scratch:
            compare(args, count, pathlib.Path(scratch))


if __name__ == "__main__":
    main()
