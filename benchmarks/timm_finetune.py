"""The peer of the fine-tuning benchmarks: timm's ResNet-18, with AdamW on a one-cycle schedule.

It runs in the peer's environment, and prints the top-1 after each epoch as a JSON list.
"""

import argparse
import json
import subprocess
import sys
import time

from contenders import CORES


def timed(command: list[str]) -> tuple[float, str]:
    """Returns the seconds that a whole process takes, and what it prints."""
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def run(python: str, data: object, **options: object) -> tuple[float, list[float]]:
    seconds, printed = timed(
        [python, __file__, str(data), *(f"--{k}={v}" for k, v in options.items())]
    )
    return seconds, json.loads(printed)


def fine_tune(args: argparse.Namespace, started: float) -> list[float]:
    import timm
    import torch
    from timm.data import create_dataset, create_loader

    torch.manual_seed(args.seed)
    layout = {"memory_format": torch.channels_last}
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=5).to(**layout)
    train, validation = (
        create_loader(
            create_dataset("", args.data, split=name),
            (3, args.image_size, args.image_size),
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
    total = 1000 if args.seconds else 3 * len(train)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=args.precision == "mixed_bfloat16")
    first_step, scores = time.perf_counter(), []
    while schedule.last_epoch < total:
        model.train()
        for images, labels in train:
            optimizer.zero_grad()
            with autocast:
                loss = torch.nn.functional.cross_entropy(model(images.to(**layout)), labels)
            loss.backward()
            optimizer.step()
            reached = schedule.last_epoch + 1
            if args.seconds:  # The schedule follows the clock.
                budget = started + args.seconds - first_step
                reached = min(total * (time.perf_counter() - first_step) / budget, total)
            while schedule.last_epoch < reached:
                schedule.step()
            if reached == total:
                break
        model.eval()
        with torch.no_grad(), autocast:
            hits = [model(x.to(**layout)).argmax(1) == y for x, y in validation]
        scores.append(torch.cat(hits).float().mean().item())
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--image_size", type=int, default=160)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, help="Train for this long, not for three epochs.")
    print(json.dumps(fine_tune(parser.parse_args(), time.perf_counter())))
