"""Times `kcv-train train --data FLOWERS` against timm's three-epoch fine-tune of ResNet-18.

    python benchmarks/finetune.py DATA/flowers --torch_python /path/to/python

Each time is a whole process, start-up included. Both sides' weights must be downloaded already.
"""

import argparse
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import flowers
from contenders import CORES


def timm_fine_tune(data: str, precision: str) -> float:
    """Runs in the peer's environment. Returns the best epoch's top-1."""
    import timm
    import torch
    from timm.data import create_dataset, create_loader

    torch.manual_seed(0)
    layout = {"memory_format": torch.channels_last}
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=5).to(**layout)
    train, validation = (
        create_loader(
            create_dataset("", data, split=name),
            (3, 160, 160),
            32,
            is_training=name == "train",
            scale=(0.5, 1.0),
            color_jitter=0,
            use_prefetcher=False,
            num_workers=CORES,
        )
        for name in ("train", "validation")
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, 3 * len(train))
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "mixed_bfloat16")
    best = 0.0
    for _ in range(3):
        model.train()
        for images, labels in train:
            optimizer.zero_grad()
            with autocast:
                loss = torch.nn.functional.cross_entropy(model(images.to(**layout)), labels)
            loss.backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad(), autocast:
            hits = [model(x.to(**layout)).argmax(1) == y for x, y in validation]
        best = max(best, torch.cat(hits).float().mean().item())
    return best


def timed(command: list[str]) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flowers", type=pathlib.Path)
    parser.add_argument("--torch_python", default=sys.executable, help="Has timm.")
    parser.add_argument("--precision", choices=("float32", "mixed_bfloat16"), default="float32")
    parser.add_argument("--as_peer", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    if options.as_peer:
        print(timm_fine_tune(str(options.flowers), options.precision))
        return
    ratios, precision = [], f"--precision={options.precision}"
    with tempfile.TemporaryDirectory() as scratch:
        data = flowers.as_folders(options.flowers, pathlib.Path(scratch, "flowers"))
        for index in range(options.rounds):
            run = pathlib.Path(scratch, f"run{index}")
            command = [sys.executable, "-m", "kcv_train", "train", f"--data={data}", precision]
            ours, _ = timed([*command, f"--run_dir={run}"])
            top1 = json.loads((run / "results.json").read_text())["best"]["val_accuracy"]
            peer = [options.torch_python, __file__, "--as_peer", str(data), precision]
            theirs, printed = timed(peer)
            print(
                f"kcv_train {top1:.1%} in {ours:.0f} s; timm {float(printed):.1%} in {theirs:.0f} s"
            )
            ratios.append(ours / theirs)
    print(f"Our time over timm's: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
