"""Where a run's time went, and what would make it faster."""

import dataclasses
import math
import shlex

from kcv_train.reporting.snapshot import StoredRun
from kcv_train.runs import record
from kcv_train.runs.history import TIMINGS, Row

#: The input pipeline is the bottleneck if steps spend this fraction of their time waiting for it.
_INPUT_BOUND = 0.15


@dataclasses.dataclass(frozen=True)
class Speed:
    """Seconds over the measured epochs.

    Attributes:
        first_only: The figures are the first epoch's, which includes compiling.
    """

    images_per_second: float
    computing: float
    waiting: float
    validating: float
    first_only: bool

    @property
    def total(self) -> float:
        return self.computing + self.waiting + self.validating

    @property
    def waiting_fraction(self) -> float:
        return self.waiting / (self.waiting + self.computing)

    @property
    def input_bound(self) -> bool:
        return self.waiting_fraction >= _INPUT_BOUND

    @property
    def too_short(self) -> bool:
        """Whether starting up may be most of what was measured."""
        return self.first_only and self.computing + self.waiting < 10

    @property
    def wait_is_known(self) -> bool:
        """A first batch is always waited for, so a first epoch without any wait was not timed."""
        return bool(self.waiting) or not self.first_only

    @property
    def verdict(self) -> str:
        if not self.wait_is_known:
            return "The wait for data was not measured"
        if self.too_short:
            return "The run was too short to show a bottleneck"
        return f"The {'input pipeline' if self.input_bound else 'model'} was the bottleneck"


def measure(run: StoredRun) -> Speed | None:
    """Leaves the first epoch out, if there are others: it compiles the step and fills caches."""
    images = run.record.resolved.steps_per_epoch * run.record.resolved.global_batch_size
    timed = [row for row in run.rows if row.keys() >= set(TIMINGS)]
    timed = [row for row in timed if row["images_per_second"] > 0 and row["seconds"] > 0]
    if not (timed and images and run.class_names):
        return None
    rows = timed[1:] or timed

    def training(row: Row) -> float:
        return min(images / row["images_per_second"], row["seconds"])

    steps = sum(map(training, rows))
    waiting = min(sum(row["data_wait_seconds"] for row in rows), steps)
    throughput = sum(training(row) * row["images_per_second"] for row in rows) / steps
    validating = sum(row["seconds"] for row in rows) - steps
    return Speed(throughput, steps - waiting, waiting, validating, rows[0]["epoch"] == 1)


def advice(run: StoredRun, speed: Speed) -> list[str]:
    """Returns what to try, leaving out what the run already does. Backticks mark code."""
    if speed.too_short:
        return []
    tips = _for_the_input(run) if speed.input_bound else _for_the_model(run)
    if speed.validating > 0.4 * speed.total and not speed.first_only:
        tips.append(
            "Validating and saving take much of each epoch. Give a smaller `--validation_data` or "
            "`--validation_fraction`."
        )
    return tips


def _for_the_input(run: StoredRun) -> list[str]:
    settings, hardware, tips = run.settings, run.record.hardware, []
    if settings.get("cache") == "none" and settings.get("epochs") != 1:
        tips.append(
            "Decode each image once, with `--cache device`, `--cache ram` or, if the images fit in "
            "neither device memory nor RAM, `--cache disk`."
        )
    data = str(settings.get("data"))
    if record.was_in_memory(data):
        tips.append("If the data is your own tf.data.Dataset, make its `map` calls parallel.")
    else:
        side = 32 * math.ceil(2 * max(settings.get("image_size") or [224]) / 32)
        source = "DATA" if "`" in data else shlex.quote(data)
        tips.append(
            "For large photos or slow storage, train on downscaled local shards: `kcv-train pack "
            f"{source} --output packed --max_side {side}`."
        )
    movable = any(settings.get(k) for k in ("randaugment_rounds", "cutmix_alpha", "mixup_alpha"))
    if movable and hardware.get("kind") == "gpu" and hardware.get("augment_on") == "host":
        tips.append("Run RandAugment, CutMix and MixUp on the GPU: `--augment_on device`.")
    if (rounds := settings.get("randaugment_rounds") or 0) > 1:
        tips.append(f"Augment less: `--randaugment_rounds {rounds - 1}`. It may cost accuracy.")
    if threads := settings.get("data_threads"):
        tips.append(f"Leave out `--data_threads {threads}`, so that every core reads images.")
    else:
        tips.append("Use a machine with more CPU cores. The input pipeline uses all of them.")
    return tips


def _for_the_model(run: StoredRun) -> list[str]:
    settings, hardware, tips = run.settings, run.record.hardware, []
    on_cpu = hardware.get("kind") == "cpu"
    if hardware.get("warning"):
        tips.append(hardware["warning"])
    elif on_cpu:
        tips.append(
            "Run the same command on a machine with a GPU or TPU. It is detected automatically."
        )
    fast_cpu = hardware.get("cpu_bfloat16") and not hardware.get("onednn_off")
    capable = fast_cpu if on_cpu else (hardware.get("capability") or [9]) >= [7]
    if capable and hardware.get("precision") == "float32":
        tips.append("This hardware is faster with mixed precision: `--use_mixed_precision`.")
    if not on_cpu:
        if not hardware.get("xla") and not settings.get("sync_batch_norm"):
            tips.append("Compile the training step with XLA: `--use_xla`.")
        if hardware.get("replicas", 1) < hardware.get("count", 1):
            tips.append("Use every device: leave out `--strategy single`.")
        tips.append("If there is memory to spare, try `--batch_size auto`.")
    if run.is_probe_only:
        tips.append("Lower `--image_size`, at some cost in accuracy.")
    else:
        if settings.get("pretrained") and not settings.get("freeze"):
            tips.append("Freeze the first half of the backbone: `--freeze 0.5`.")
        if min(settings.get("train_image_size") or settings.get("image_size") or [0]) > 64:
            tips.append("Train on smaller crops: `--train_image_size` or `--progressive_sizes`.")
    tips.append("Choose a smaller `--model_name`; `kcv-train models` lists them.")
    return tips
