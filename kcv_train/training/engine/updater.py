"""From summed gradients to new weights: guard, accumulation, clipping, decay, EMA, loss scale."""

from collections.abc import Sequence

import keras
from keras import ops

from kcv_train.config import Config
from kcv_train.training import learning_rate
from kcv_train.training.engine import optimizers, pure
from kcv_train.training.engine.param_groups import ParamGroup
from kcv_train.training.engine.pure import Tensor

_FIRST_LOSS_SCALE = 2.0**15
_LARGEST_LOSS_SCALE = 2.0**24
_STEPS_BEFORE_SCALE_DOUBLES = 2000


def _norm(tensors: Sequence[Tensor]) -> Tensor:
    return ops.sqrt(ops.sum(ops.stack([ops.sum(ops.square(tensor)) for tensor in tensors])))


class Updater:
    """Applies a step to a network, or nothing of it if any part is not finite.

    Its own state is stored with the optimizer's variables, which `fit()` carries on every backend.

    Attributes:
        active: The weights that are not frozen now. Gradients come in this order.
    """

    def __init__(
        self,
        network: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        groups: list[ParamGroup],
        config: Config,
        scale_loss: bool,
    ) -> None:
        self.optimizer = optimizer
        self.active = groups
        trainable = [group.weight for group in groups]
        self._coupled = optimizers.decay_is_coupled(config)
        self._clip_norm = learning_rate.clip_norm(config)
        self._accumulation = config.gradient_accumulation_steps
        self._ema_decay = config.ema_decay
        self._scale_loss = scale_loss

        optimizer.build(trainable)
        slots = optimizer.variables
        first_scale = keras.initializers.Constant(_FIRST_LOSS_SCALE)
        self._scale = optimizer.add_variable((), first_scale, "float32", name="loss_scale")
        self._good_in_a_row, self._skipped_in_a_row, self._skipped, self._pending = (
            optimizer.add_variable((), dtype="int32", name=name)
            for name in ("good_in_a_row", "skipped_in_a_row", "skipped", "accumulated_steps")
        )
        summed = groups if self._accumulation > 1 else []
        self._sums = {g: optimizer.add_variable_from_reference(g.weight, "sum") for g in summed}
        averaged = [v for v in network.weights if "float" in v.dtype] if self._ema_decay else []
        #: Pairs of a weight, BatchNorm statistics included, and its moving average.
        self.averages = [(v, optimizer.add_variable_from_reference(v, "ema")) for v in averaged]
        for weight, average in self.averages:
            average.assign(ops.copy(weight.value))  # JAX may not be handed one buffer twice.

        self.variables = [*network.variables, *optimizer.variables]
        #: The variables under the names that checkpoints store them by.
        self.groups = {
            "model": network.variables,
            "optimizer": slots,
            "guard": [self._scale, self._good_in_a_row, self._skipped_in_a_row, self._skipped],
            "accumulation": [self._pending, *self._sums.values()],
            "ema": [average for _, average in self.averages],
        }

    @property
    def loss_scale(self) -> Tensor:
        return self._scale.value if self._scale_loss else 1.0

    def apply(
        self, loss: Tensor, gradients: list[Tensor], changes: dict[int, Tensor]
    ) -> dict[str, Tensor]:
        """Takes one step, inside `pure.run`. Returns scalars that say how it went.

        Args:
            gradients: Of the scaled loss, already summed over the replicas, so that clipping and
                the decision to skip are the same on all of them.
            changes: What the forward pass would assign, by position in `variables`.
        """
        if self._scale_loss:
            gradients = [gradient / self._scale.value for gradient in gradients]
        norm = _norm(gradients)
        statistics = [v for i, v in changes.items() if "float" in self.variables[i].dtype]
        finite = ops.isfinite(loss + norm + sum(ops.sum(value) for value in statistics))

        def accept() -> None:
            for index, value in changes.items():
                self.variables[index].assign(value)
            if self._sums:
                self._accumulate(gradients)
            else:
                self._update(gradients, norm)

        pure.when(finite, self.variables, accept)
        self._count(finite)
        return {
            "finite": finite,
            "loss": loss,
            "gradient_norm": norm,
            "skipped_in_a_row": self._skipped_in_a_row.value,
            "skipped": self._skipped.value,
        }

    def _accumulate(self, gradients: list[Tensor]) -> None:
        sums = [self._sums[group] for group in self.active]
        for total, gradient in zip(sums, gradients, strict=True):
            total.assign_add(gradient / self._accumulation)
        self._pending.assign_add(1)

        def flush() -> None:
            means = [total.value for total in sums]
            self._update(means, _norm(means))
            for variable in (self._pending, *sums):
                variable.assign(ops.zeros(variable.shape, variable.dtype))

        pure.when(ops.equal(self._pending.value, self._accumulation), self.variables, flush)

    def _update(self, gradients: list[Tensor], norm: Tensor) -> None:
        if self._clip_norm:
            shrink = self._clip_norm / ops.maximum(norm, self._clip_norm)
            gradients = [gradient * shrink for gradient in gradients]
        lr = ops.convert_to_tensor(self.optimizer.learning_rate)
        counter = self.optimizer.iterations
        done = counter.value
        for group, gradient in zip(self.active, gradients, strict=True):
            # Adam's bias correction counts updates, and a weight that was frozen has had fewer.
            counter.assign(
                ops.maximum(done - group.first_update, 0) if group.first_update else done
            )
            if self._coupled and group.decay:
                gradient += group.decay * group.weight.value
            weight_lr = lr if group.lr_multiplier == 1 else lr * group.lr_multiplier
            decay = 0.0 if self._coupled else group.decay
            self.optimizer.decaying_step(gradient, group.weight, weight_lr, decay)
        counter.assign(done + 1)
        if self.averages:
            # The decay warms up, so that the initial weights fade from the average quickly.
            updates = ops.cast(self.optimizer.iterations.value, "float32")
            decay = ops.minimum(self._ema_decay, (1 + updates) / (10 + updates))
            for weight, average in self.averages:
                average.assign_add((1 - decay) * (weight.value - average.value))

    def _count(self, finite: Tensor) -> None:
        good = ops.where(finite, self._good_in_a_row.value + 1, 0)
        self._good_in_a_row.assign(good)
        self._skipped_in_a_row.assign(ops.where(finite, 0, self._skipped_in_a_row.value + 1))
        self._skipped.assign_add(ops.where(finite, 0, 1))
        if self._scale_loss:
            grow = ops.equal(good % _STEPS_BEFORE_SCALE_DOUBLES, 0)
            factor = ops.where(finite, ops.where(grow, 2.0, 1.0), 0.5)
            self._scale.assign(ops.clip(self._scale.value * factor, 1.0, _LARGEST_LOSS_SCALE))
