"""timm and torchvision, on class folders, with a persistent worker per core.

Like ours, their batches stay uint8: converting and normalising is left to the device.
"""

import pathlib
from collections.abc import Callable
from typing import Any

import torch

import contenders as work
from contenders import Tick, drain


def timm(tick: Tick, data: pathlib.Path, batch_size: int = work.BATCH_SIZE) -> None:
    drain(_timm_loader(data, work.SIDE, batch_size), tick)


def timm_training(
    tick: Tick, data: pathlib.Path, model_name: str, side: int, batch_size: int, precision: str
) -> None:
    """The loop of timm's train.py with --channels-last, and --amp for bfloat16."""
    from timm import create_model
    from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
    from timm.loss import SoftTargetCrossEntropy
    from timm.optim import create_optimizer_v2

    batches = iter(_timm_loader(data, side, batch_size))  # Forks before any thread pool starts.
    model = create_model(model_name).to(memory_format=torch.channels_last)
    optimizer = create_optimizer_v2(model, "momentum", work.LEARNING_RATE, momentum=work.MOMENTUM)
    entropy = SoftTargetCrossEntropy()
    mean, spread = (
        255 * torch.tensor(values).view(1, 3, 1, 1)
        for values in (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    )
    for images, labels in batches:
        images = images.float().sub_(mean).div_(spread)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "mixed_bfloat16"):
            loss = entropy(model(images.contiguous(memory_format=torch.channels_last)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        tick(len(labels))


def _timm_loader(data: pathlib.Path, side: int, batch_size: int) -> Any:
    """What timm's train.py builds for its prefetcher."""
    from timm.data import FastCollateMixup, create_dataset, create_transform

    policy = f"rand-m{round(work.MAGNITUDE * 10)}-n{work.ROUNDS}-mstd1.5-p{work.RATE:.3f}-inc1"
    dataset = create_dataset("", str(data), is_training=True)
    dataset.transform = create_transform(
        side,
        is_training=True,
        scale=work.CROP_AREA,
        ratio=work.CROP_ASPECT,
        auto_augment=policy,
        interpolation="bilinear",
        use_prefetcher=True,
    )
    mix = FastCollateMixup(0.0, 1.0, num_classes=work.CLASSES, label_smoothing=work.SMOOTHING)
    return _loader(dataset, batch_size, mix)


def torchvision(
    tick: Tick,
    data: pathlib.Path,
    tensors: bool,
    gluon: bool = False,
    antialias: bool = True,
    batch_size: int = work.BATCH_SIZE,
) -> None:
    """Transforms v2, on Pillow images or on the uint8 `tensors` that its docs advise for speed."""
    from torchvision.datasets import ImageFolder
    from torchvision.datasets.folder import pil_loader
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    bilinear = v2.InterpolationMode.BILINEAR
    policy = v2.RandAugment(work.ROUNDS, round(work.MAGNITUDE * 30), interpolation=bilinear)
    area = work.GLUON_AREA if gluon else work.CROP_AREA
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(work.SIDE, area, work.CROP_ASPECT, antialias=antialias),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(*[work.GLUON_JITTER] * 3) if gluon else policy,
            v2.PILToTensor(),
        ]
    )
    mix = v2.CutMix(num_classes=work.CLASSES)

    def collate(rows: Any) -> Any:
        batch = torch.utils.data.default_collate(rows)
        return batch if gluon else mix(*batch)

    read = (lambda path: decode_image(path, mode="RGB")) if tensors else pil_loader
    drain(_loader(ImageFolder(data, transform, loader=read), batch_size, collate), tick)


def _loader(dataset: Any, batch_size: int, collate: Callable[[Any], Any]) -> Any:
    # One long epoch, so that no turn includes the pause between two.
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**9)
    return torch.utils.data.DataLoader(
        dataset,
        batch_size,
        sampler=sampler,
        num_workers=work.CORES,
        collate_fn=collate,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
