"""The distillation loss of Hinton et al.

Keras's `LogitsDistillation` gives one number for a batch, so it cannot weigh examples or leave out
unreadable ones, and it has no multi-label form.
"""

import dataclasses
from typing import NamedTuple

from keras import ops

from kcv_train.training.engine.pure import Tensor


class Targets(NamedTuple):
    """A batch's labels, and the teacher's probabilities or, until it has run, its images."""

    labels: Tensor
    teacher: Tensor


@dataclasses.dataclass(frozen=True)
class SoftLoss:
    """`weight` is the teacher's fraction of the loss."""

    weight: float
    temperature: float
    multi_label: bool

    def softened(self, logits: Tensor) -> Tensor:
        return (ops.sigmoid if self.multi_label else ops.softmax)(logits / self.temperature)

    def blended(self, label_losses: Tensor, soft: Tensor, logits: Tensor) -> Tensor:
        """Returns each example's loss. The square keeps the gradients' scale at any temperature."""
        logits = logits / self.temperature
        if self.multi_label:
            present = _divergence(soft, ops.log_sigmoid(logits))
            divergence = ops.mean(present + _divergence(1 - soft, ops.log_sigmoid(-logits)), -1)
        else:
            divergence = ops.sum(_divergence(soft, ops.log_softmax(logits)), -1)
        return (1 - self.weight) * label_losses + self.weight * self.temperature**2 * divergence


def _divergence(target: Tensor, log_predicted: Tensor) -> Tensor:
    """Returns the terms of the Kullback-Leibler divergence."""
    return target * (ops.log(ops.maximum(target, 1e-12)) - log_predicted)
