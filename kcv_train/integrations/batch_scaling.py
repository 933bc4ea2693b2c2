"""Adapts a published recipe to another batch size or number of epochs."""

from collections.abc import Callable
from typing import Any

from kcv_train.config import Config
from kcv_train.recipe import Values


def rescaled(published: Config) -> Callable[[Values, Values], Values]:
    """Returns a recipe's `adapt`, for a config with `global_batch_size` and `warmup_epochs`.

    The default learning rate stays proportional to the images in one update, however they are split
    across devices and accumulated steps. A shorter run gets a shorter warm-up.
    """

    def adapt(given: Values, options: Values) -> Values:
        asked, defaults = published.replace(**given), dict[str, Any]()
        if "batch_size" in given:
            defaults["global_batch_size"] = None
        images = asked.batch_size * asked.gradient_accumulation_steps
        if not asked.scale_learning_rate:
            images = published.global_batch_size or images
        scale = images / published.batch_size
        defaults["initial_learning_rate"] = published.initial_learning_rate * scale
        if "warmup_steps_percentage" in given or asked.epochs < published.epochs:
            defaults["warmup_epochs"] = None
            defaults["warmup_steps_percentage"] = (published.warmup_epochs or 0) / published.epochs
        return defaults

    return adapt
