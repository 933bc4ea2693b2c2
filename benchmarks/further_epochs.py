"""Measures what five further epochs add to ResNet-18's probe, and what timm reaches in that time.

    python benchmarks/further_epochs.py DATA/flowers [--image_size 96] [--torch_python PYTHON]

Each time is a whole process. Other flags go to `kcv-train train`.
"""

import argparse
import csv
import pathlib
import sys
import tempfile

import flowers
import timm_finetune


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flowers", type=pathlib.Path)
    parser.add_argument("--image_size", type=int, default=96)
    parser.add_argument("--per_class", type=int, nargs="+", default=[80, 200])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--torch_python", help="Has timm.")
    args, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "kcv_train", "train", "--epochs=6", "--noreport", *flags]
    command += ["--pretrained=hf://timm/resnet18.a1_in1k", f"--image_size={args.image_size}"]
    for count in args.per_class:
        with tempfile.TemporaryDirectory() as scratch:
            data = flowers.as_folders(args.flowers, pathlib.Path(scratch, "flowers"), count)
            for seed in args.seeds:
                run = pathlib.Path(scratch, f"run{seed}")
                seconds, _ = timm_finetune.timed(
                    [*command, f"--data={data}", f"--seed={seed}", f"--run_dir={run}"]
                )
                rows = csv.DictReader((run / "metrics.csv").read_text().splitlines())
                top1 = [float(row["val_accuracy"]) for row in rows]
                line = f"{5 * count} images, seed {seed}: {top1[0]:.1%} -> {top1[-1]:.1%}"
                line += f" in {seconds:.0f} s"
                if args.torch_python:
                    seconds, scores = timm_finetune.run(
                        args.torch_python,
                        data,
                        image_size=args.image_size,
                        seed=seed,
                        seconds=seconds,
                    )
                    line += f"; timm {scores[-1]:.1%} after {len(scores)} epochs in {seconds:.0f} s"
                print(line, flush=True)


if __name__ == "__main__":
    main()
