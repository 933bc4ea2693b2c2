"""A trained model with all that is needed to use it, from wherever it is kept."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kcv_train.config import FRAMING, Config, parse, parsers
from kcv_train.data.splits.types import Split
from kcv_train.errors import UsageError
from kcv_train.inference import foreign, metrics, saved
from kcv_train.models import creation
from kcv_train.models.surgery import graph
from kcv_train.runtime import devices


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A model that takes framed RGB pictures, and what its outputs mean.

    Attributes:
        model: Uncalibrated, with the layers "logits" and "probabilities".
        framing: The settings in `config.FRAMING`.
        settings: Those of the run that made the model, if its folder is at hand.
        trained_on: That run's size and fingerprint of its "train" and "validation" splits.
        started_in: The folder that its relative paths start from.
        note: All that the model's file says of it, such as the `metrics` of its epoch.
        named: False if the class names are only placeholders: "0", "1", ...
    """

    model: keras.Model
    class_names: tuple[str, ...] = dataclasses.field(repr=False)
    multi_label: bool
    framing: dict[str, Any]
    temperature: float = 1.0
    run_dir: str | None = None
    settings: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    trained_on: dict[str, dict[str, Any]] | None = dataclasses.field(default=None, repr=False)
    started_in: str | None = dataclasses.field(default=None, repr=False)
    note: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    named: bool = True

    @functools.cached_property
    def _network(self) -> keras.Model:
        return keras.Model(self.model.inputs[0], self.model.get_layer("logits").output)

    def logits(self, images: np.ndarray) -> np.ndarray:
        """Maps framed uint8 images [N, H, W, 3] to float32 logits, before the temperature."""
        logits = self._network.predict_on_batch(np.asarray(images, np.float32))
        return np.asarray(logits, np.float32)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Returns the calibrated probabilities."""
        return metrics.probabilities(logits, self.multi_label, self.temperature)

    def open_split(self, name: str = "validation", data: Any = None) -> Split:
        """Returns a split of the run's own data or of `data`, labelled by our class list.

        Data that has no such split but only one, as a folder of classes does, gives that one.
        """
        from kcv_train.inference import eval_data

        return eval_data.select(self, data, name, strict=False).split


def of_note(model: keras.Model, note: dict[str, Any], **more: Any) -> Classifier:
    """Returns the classifier that a model and its note, as in a `.keras` file, describe."""
    return Classifier(
        model,
        tuple(note["class_names"]),
        note["multi_label"],
        {name: parse(name, note[name]) for name in FRAMING},
        note.get("temperature", 1.0),
        note=note,
        **more,
    )


def load(
    reference: Any,
    *,
    class_names: Sequence[str] | None = None,
    as_trained: bool = False,
    **framing: Any,
) -> Classifier:
    """Loads a run folder, a `.keras` file, `hf://owner/name`, a `Run` or a Keras model.

    The model computes in float32, which every machine and every export format can.

    Args:
        class_names: Names for the classes of a model that has none, or only numbers.
        as_trained: Keep the model's mixed precision if this machine is fast in it.
        **framing: Settings in `config.FRAMING`, to replace the model's own.
    """
    devices.prepare(Config())
    keep = devices.find(Config(strategy="single"), 1).plan.precision if as_trained else None
    more: dict[str, Any] = {}
    if isinstance(reference, keras.Model):
        name, model, note = "The model", reference, None
    elif isinstance(reference, str) and reference.startswith("hf://"):
        name, (model, note) = reference, creation.from_hub(reference)
        more = {"named": not all(name.isdigit() for name in note["class_names"])}
    else:
        found = saved.find(_path(reference))
        name, model, note = found.path, getattr(reference, "model", None), found.note
        if model is None or saved.mixed_policy(model) not in (None, keep):
            model = saved.model_of(found, keep)
        if run := found.record:
            more = {"run_dir": found.run_dir, "settings": run["settings"]}
            more |= {"trained_on": run["data"], "started_in": run.get("started_in")}
    if note is None:
        model, note = foreign.adopt(model, name, framing, class_names is not None)
        more = {"named": False}
    classifier = _reframed(of_note(model, note, **more), framing)
    return classifier if class_names is None else _renamed(classifier, tuple(class_names))


def _path(reference: Any) -> str:
    if isinstance(reference, str | os.PathLike):
        return parsers.checked(parsers.path, reference, "model")
    if isinstance(getattr(reference, "dir", None), str):
        return reference.dir
    raise UsageError(f"A {type(reference).__name__} is not a model. {saved.KINDS}")


def _reframed(classifier: Classifier, changes: dict[str, Any]) -> Classifier:
    framing, model = classifier.framing | changes, classifier.model
    if framing["image_size"] != classifier.framing["image_size"]:
        model = graph.resized(model, framing["image_size"])
    return dataclasses.replace(classifier, model=model, framing=framing)


def _renamed(classifier: Classifier, names: tuple[str, ...]) -> Classifier:
    own = classifier.class_names
    if len(names) != len(own):
        raise UsageError(
            f"`class_names` has {len(names):,} names, but the model has {len(own):,} classes."
        )
    return dataclasses.replace(classifier, class_names=names, named=True)
