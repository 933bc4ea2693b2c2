"""What `train` returns."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

from kcv_train.inference.outputs import Predictions


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run. In a notebook it shows its report.

    Attributes:
        history: Each column of `metrics.csv`, with a value per epoch.
        dir: The run folder.
        class_names: What each of the model's outputs stands for.
        results: The content of `results.json`: `best` epoch, `test` metrics, `damaged` images.
        predictions: The best model's `logits` and the `labels` of the validation split; None if
            the run had finished before this call.
    """

    _load: Callable[[], keras.Model] = dataclasses.field(repr=False)
    history: dict[str, list[float]] = dataclasses.field(repr=False)
    dir: str
    class_names: list[str] = dataclasses.field(repr=False)
    results: dict[str, Any] = dataclasses.field(repr=False)
    predictions: Predictions | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def model(self) -> keras.Model:
        """The best epoch's model, as in `best.keras`: RGB from 0 to 255 in, probabilities out."""
        return self._load()

    def _repr_html_(self) -> str:
        from kcv_train.reporting import page

        return page.notebook_html(self.dir)
