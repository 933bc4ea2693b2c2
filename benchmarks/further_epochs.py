"""Measures what five further epochs add to ResNet-18's probe, with the default settings.

python benchmarks/further_epochs.py DATA/flowers [--image_size 96]
"""

import argparse
import logging
import pathlib
import tempfile

import flowers

import kcv_train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flowers", type=pathlib.Path)
    parser.add_argument("--image_size", type=int, default=96)
    parser.add_argument("--per_class", type=int, nargs="+", default=[80, 200])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    logging.getLogger("kcv_train").setLevel("WARNING")
    logging.getLogger("kcv_train.results").setLevel("ERROR")
    for count in args.per_class:
        with tempfile.TemporaryDirectory() as scratch:
            data = flowers.as_folders(args.flowers, pathlib.Path(scratch, "flowers"), count)
            for seed in args.seeds:
                top1 = kcv_train.train(
                    data=data,
                    pretrained="hf://timm/resnet18.a1_in1k",
                    image_size=args.image_size,
                    epochs=6,
                    seed=seed,
                    run_dir=f"{scratch}/run{seed}",
                    report=False,
                ).history["val_accuracy"]
                print(
                    f"{5 * count} images, seed {seed}: {top1[0]:.1%} -> {top1[-1]:.1%}", flush=True
                )


if __name__ == "__main__":
    main()
