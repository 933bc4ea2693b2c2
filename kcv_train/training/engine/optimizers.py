"""The optimizer that the settings ask for. `Updater` steps it a weight at a time."""

from typing import Any

import keras
from keras import ops

from kcv_train.config import Config
from kcv_train.training.engine.pure import Tensor


class _Scoped:
    """Makes a Keras optimizer's `update_step` obey `pure.run`.

    On TensorFlow, Keras's optimizers reach past Keras variables to the `tf.Variable` inside.
    """

    def assign(self, variable: keras.Variable, value: Tensor) -> None:
        variable.assign(value)

    def assign_add(self, variable: keras.Variable, value: Tensor) -> None:
        variable.assign_add(value)

    def assign_sub(self, variable: keras.Variable, value: Tensor) -> None:
        variable.assign_sub(value)

    def _var_key(self, variable: keras.Variable) -> int:
        return id(variable)

    def decaying_step(
        self, gradient: Tensor, weight: keras.Variable, rate: Tensor, decay: float
    ) -> None:
        """An update with decoupled weight decay."""
        if decay:
            weight.assign(weight.value * (1 - rate * decay))
        self.update_step(gradient, weight, rate)  # type: ignore[attr-defined]


class SGD(_Scoped, keras.optimizers.SGD):
    pass


class Adam(_Scoped, keras.optimizers.Adam):
    pass


class RMSprop(_Scoped, keras.optimizers.RMSprop):
    pass


class Lamb(_Scoped, keras.optimizers.Lamb):
    def decaying_step(
        self, gradient: Tensor, weight: keras.Variable, rate: Tensor, decay: float
    ) -> None:
        """As published, the decay is part of what the trust ratio scales. Keras leaves it out."""
        index = self._get_variable_index(weight)
        mean, square = self._momentums[index], self._velocities[index]
        mean.assign_add((gradient - mean.value) * (1 - self.beta_1))
        square.assign_add((ops.square(gradient) - square.value) * (1 - self.beta_2))
        count = ops.cast(self.iterations.value + 1, "float32")
        spread = ops.sqrt(square.value / (1 - ops.power(self.beta_2, count))) + self.epsilon
        update = mean.value / (1 - ops.power(self.beta_1, count)) / spread + decay * weight.value
        if decay or not self.trusts_decayed_only:
            size, length = (ops.sqrt(ops.sum(ops.square(x))) for x in (weight.value, update))
            update *= ops.where(ops.logical_and(size > 0, length > 0), size / length, 1.0)
        weight.assign_sub(rate * update)

    #: Norms and biases that are spared the decay are spared the trust ratio too, as in timm.
    trusts_decayed_only = False


def build(config: Config, rate: Any) -> keras.optimizers.Optimizer:
    """`rate` is a number or a schedule."""
    if config.optimizer == "sgd":
        return SGD(rate, momentum=config.momentum, nesterov=config.nesterov)
    if config.optimizer == "rmsprop":
        return RMSprop(rate, momentum=config.momentum)
    if config.optimizer == "lamb":
        lamb = Lamb(rate, beta_1=config.momentum, epsilon=1e-6)
        lamb.trusts_decayed_only = config.weight_decay > 0
        return lamb
    return Adam(rate, beta_1=config.momentum, epsilon=1e-8)


def decay_is_coupled(config: Config) -> bool:
    if config.weight_decay_mode:
        return config.weight_decay_mode == "coupled"
    return config.optimizer not in ("adamw", "lamb")
