"""A trained model that gives logits for the student's classes."""

import functools
import hashlib
import io
from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import ops

from kcv_train.config import Config
from kcv_train.data.pipeline.damage import Damage
from kcv_train.data.splits.opening import subset
from kcv_train.data.splits.types import Split
from kcv_train.errors import UsageError
from kcv_train.inference import classifier, matching, scoring
from kcv_train.inference.classifier import Classifier
from kcv_train.inference.options import BATCH_SIZE
from kcv_train.models.surgery import precision
from kcv_train.runtime import backend
from kcv_train.runtime.devices import Devices
from kcv_train.training.engine.pure import Tensor
from kcv_train.utils import fs, log
from kcv_train.utils.text import printable, some

#: Images whose logits are cached together; an interrupt loses at most so many.
_CHUNK = 4096
_CACHE_FORMAT = 1


class Teacher:
    """Its logits are calibrated, as in `predict`, and in the order of `train`'s classes."""

    def __init__(self, config: Config, train: Split) -> None:
        own = {"pixel_range": config.pixel_range} if config.pixel_range else {}
        self._classifier = classifier.load(config.teacher, **own)
        self._columns = _columns(self._classifier, train)
        self.size: tuple[int, int] = self._classifier.preprocessing["image_size"]
        self.parameters: int = self._classifier.model.count_params()

    @functools.cached_property
    def digest(self) -> str:
        """Identifies what it predicts, wherever its file is."""
        loaded = self._classifier
        settings = (self._columns, loaded.temperature, sorted(loaded.preprocessing.items()))
        digest = hashlib.sha256(repr(settings).encode())
        for weight in loaded.model.get_weights():
            digest.update(weight.tobytes())
        return digest.hexdigest()[:16]

    def on_devices(
        self, devices: Devices
    ) -> tuple[list[keras.Variable], Callable[[Tensor], Tensor]]:
        """Returns variables, and their function from images to logits, in the run's precision."""
        model, plan = self._classifier.model, devices.plan
        if plan.strategy != "single" or plan.precision != "float32":
            with devices.strategy.scope(), backend.quick_initializers():
                model = precision.rebuilt(model, plan.precision, own_classes=True)
            model.set_weights(self._classifier.model.get_weights())
        network = keras.Model(model.inputs[0], model.get_layer("logits").output)

        def logits(images: Tensor) -> Tensor:
            every = ops.cast(network(ops.cast(images, "float32"), training=False), "float32")
            return ops.take(every, np.int32(self._columns), axis=1) / self._classifier.temperature

        return list(network.variables), logits

    def logits(self, split: Split, damage: Damage) -> Iterator[np.ndarray]:
        """Yields the float16 logits of the whole images, in chunks, which are cached on disk."""
        common = f"{_CACHE_FORMAT} {self.digest} {split.store.revision()}".encode()
        with log.ProgressBar("Running the teacher", len(split)) as bar:
            for start in range(0, len(split), _CHUNK):
                chunk = subset(split, np.arange(start, min(start + _CHUNK, len(split))))
                key = hashlib.sha256(common + chunk.records.tobytes()).hexdigest()[:32]
                path = str(fs.cache_dir() / "teacher" / f"{key}.npy")
                if stored := fs.read_if_exists(path):
                    bar.update(len(chunk))
                    yield np.load(io.BytesIO(stored))
                    continue
                logits = np.concatenate(list(self._computed(chunk, damage, bar)))
                with log.warning_on_error("cache the teacher's predictions"):
                    np.save(data := io.BytesIO(), logits)
                    fs.make_dirs(str(fs.cache_dir() / "teacher"))
                    fs.write(path, data.getvalue())
                yield logits

    def _computed(self, split: Split, damage: Damage, bar: log.ProgressBar) -> Iterator[np.ndarray]:
        for batch in scoring.batches(self._classifier, split, BATCH_SIZE, False, damage):
            damage.check()
            logits = batch.logits[:, self._columns] / self._classifier.temperature
            logits = np.where(batch.readable[:, None], logits, 0)
            if not np.isfinite(logits).all():
                raise UsageError(
                    "The teacher's predictions are not numbers. Give another --teacher."
                )
            bar.update(len(logits))
            yield logits.clip(-6e4, 6e4).astype(np.float16)


def _columns(teacher: Classifier, train: Split) -> list[int]:
    """Returns the teacher's output for each class of the data. It may have more."""
    if teacher.multi_label != train.multi_label:
        kinds = ("one label per image", "several labels per image")
        raise UsageError(
            f"The teacher predicts {kinds[teacher.multi_label]}, but the data has "
            f"{kinds[train.multi_label]}. Give a --teacher that was trained on such data."
        )
    theirs, ours = teacher.class_names, train.class_names
    found = list(map(matching.finder(theirs), ours))
    if None not in found:
        return [index for index in found if index is not None]
    if len(theirs) == len(ours) and (matching.are_numbers(theirs) or matching.are_numbers(ours)):
        log.warn(
            f"Assuming that the teacher's classes ({printable(some(theirs))}) are in the order of "
            f"the data's ({printable(some(ours))})."
        )
        return list(range(len(ours)))
    lacking = [repr(name) for name, index in zip(ours, found, strict=True) if index is None]
    raise UsageError(
        f"The teacher has no class {some(lacking)}; its classes are {printable(some(theirs))}. "
        "Train it on this data first, and give that run as --teacher."
    )
