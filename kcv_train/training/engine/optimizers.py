"""The optimizer that the settings ask for. `Updater` steps it a weight at a time."""

import math
from typing import Any

import keras
from keras import ops

from kcv_train._compat import keras_internals
from kcv_train.config import Config
from kcv_train.training.engine.pure import Tensor


class _Scoped(keras_internals.StatelessUpdates):
    def __init__(self, learning_rate: Any, **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)  # type: ignore[call-arg]
        #: None if the learning rate is a variable, which callbacks may set.
        self.schedule = learning_rate if callable(learning_rate) else None

    def decaying_step(
        self, gradient: Tensor, weight: keras.Variable, learning_rate: Tensor, decay: float
    ) -> None:
        """An update with decoupled weight decay."""
        if decay:
            weight.assign(weight.value * (1 - learning_rate * decay))
        self.update_step(gradient, weight, learning_rate)  # type: ignore[attr-defined]


class SGD(_Scoped, keras.optimizers.SGD):
    pass


class Adam(_Scoped, keras.optimizers.Adam):
    pass


class RMSprop(_Scoped, keras.optimizers.RMSprop):
    pass


class Lamb(_Scoped, keras.optimizers.Lamb):
    def decaying_step(
        self, gradient: Tensor, weight: keras.Variable, learning_rate: Tensor, decay: float
    ) -> None:
        """As published, the decay is part of what the trust ratio scales. Keras leaves it out."""
        mean, square = keras_internals.moments(self, weight)
        mean.assign_add((gradient - mean.value) * (1 - self.beta_1))
        square.assign_add((ops.square(gradient) - square.value) * (1 - self.beta_2))
        count = ops.cast(self.iterations.value + 1, "float32")
        denominator = ops.sqrt(square.value / (1 - ops.power(self.beta_2, count))) + self.epsilon
        update = (
            mean.value / (1 - ops.power(self.beta_1, count)) / denominator + decay * weight.value
        )
        if decay or not self.adapt_decayed_only:
            weight_norm, update_norm = (
                ops.sqrt(ops.sum(ops.square(x))) for x in (weight.value, update)
            )
            update *= ops.where(
                ops.logical_and(weight_norm > 0, update_norm > 0), weight_norm / update_norm, 1.0
            )
        weight.assign_sub(learning_rate * update)

    #: As in timm, weights that get no weight decay get no trust ratio either.
    adapt_decayed_only = False


class Muon(Adam):
    """Momentum with orthogonalised updates for hidden kernels, and Adam for the other weights.

    Keras's own Muon passes over convolutions. An update has Adam's usual size, so that the two can
    share a learning rate and a weight decay.
    """

    def update_step(self, gradient: Tensor, weight: keras.Variable, learning_rate: Tensor) -> None:
        columns = weight.shape[-1] if "kernel" in weight.name else 1
        rows = math.prod(weight.shape) // columns
        if min(rows, columns) < 8 or weight.path.split("/")[-2:-1] == ["logits"]:
            super().update_step(gradient, weight, learning_rate)
            return
        mean, _ = keras_internals.moments(self, weight)
        mean.assign_add((gradient - mean.value) * (1 - self.beta_1))
        nesterov = self.beta_1 * mean.value + (1 - self.beta_1) * gradient
        update = orthogonalized(ops.reshape(nesterov, (rows, columns)))
        size = learning_rate * 0.2 * math.sqrt(max(rows, columns))
        weight.assign_sub(size * ops.reshape(update, weight.shape))


def orthogonalized(matrix: Tensor) -> Tensor:
    """Moves the singular values towards 1, by three Newton-Schulz steps."""
    wide = matrix.shape[0] < matrix.shape[1]
    x = ops.transpose(matrix) if wide else matrix
    x = x / (ops.sqrt(ops.sum(ops.square(x))) + 1e-12)
    for _ in range(3):
        gram = ops.matmul(ops.transpose(x), x)
        x = 3.4445 * x + ops.matmul(x, -4.7750 * gram + 2.0315 * ops.matmul(gram, gram))
    return ops.transpose(x) if wide else x


def build(config: Config, learning_rate: Any) -> keras.optimizers.Optimizer:
    """`learning_rate` is a number or a schedule."""
    if config.optimizer == "sgd":
        return SGD(learning_rate, momentum=config.momentum, nesterov=config.nesterov)
    if config.optimizer == "rmsprop":
        return RMSprop(learning_rate, momentum=config.momentum)
    if config.optimizer == "lamb":
        lamb = Lamb(learning_rate, beta_1=config.momentum, epsilon=1e-6)
        lamb.adapt_decayed_only = config.weight_decay > 0
        return lamb
    kind = Muon if config.optimizer == "muon" else Adam
    return kind(learning_rate, beta_1=config.momentum, epsilon=1e-8)


def decay_is_coupled(config: Config) -> bool:
    if config.weight_decay_mode:
        return config.weight_decay_mode == "coupled"
    return config.optimizer not in ("adamw", "lamb", "muon")
