"""`train` and `find_learning_rate`: each settles what is asked, then loads and calls its runner."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.recipe import Recipe
from kcv_train.training import request as requests

if TYPE_CHECKING:
    from kcv_train.training.result import Run
    from kcv_train.training.tools.lr_finder import RateTest


def train(
    config: Config | None = None,
    *,
    recipe: str | Recipe | None = None,
    callbacks: Sequence[Any] = (),
    metrics: Sequence[Any] = (),
    loss: Any = None,
    augment: Callable[..., Any] | None = None,
    model: Any = None,
    **settings: Any,
) -> "Run":
    """Trains a classifier, or resumes the run that an earlier, identical call began.

    Args:
        config: Settings to start from, instead of a recipe's.
        recipe: The name of a recipe whose defaults to start from, such as "imagenet". By
            default "finetune"; a model that is named without `pretrained` trains from scratch.
        callbacks: Keras callbacks. One with `get_state()` and `set_state(state)` has its state,
            any JSON value, saved in checkpoints.
        metrics: Keras metrics or functions of (one-hot labels, probabilities), logged beside ours.
        loss: A Keras loss or such a function, with a value per example. It replaces cross-entropy
            and its label smoothing.
        augment: `augment(image, seed)` in TensorFlow ops, for one cropped uint8 image; replaces
            RandAugment. Drawing from `seed` with stateless ops keeps a resume exact.
        model: Your own Keras model, or a function that builds it; docs/models.md has the terms.
        **settings: Fields of `Config`, such as `data`, `model_name` and `epochs`.

    Returns:
        The run, with its best `model`, its `history` and its `dir`.

    Raises:
        UsageError: A setting or the data is wrong.
        RunError: The run cannot go on: the disk is full, say, or the model has diverged.
    """
    code = dict(callbacks=callbacks, metrics=metrics, loss=loss, augment=augment, model=model)
    request = requests.settle(config, recipe, settings, code)

    def start(config: Config, more: Sequence[Any] = (), **hooks: Any) -> "Run":
        from kcv_train.training import runner

        return runner.run(request.origin, config, request.extras(more, hooks), request.among)

    run = request.carried_out_by(start)
    if request.demonstrating:
        print(
            "That was a demonstration on generated pictures. To train on real data:\n"
            f"  kcv-train train --recipe {request.recipe.name} "
            f"--model_name {request.config.model_name} "
            f"--{requests.data_flag(request.recipe)} /path/to/tfrecords"
        )
    return run


def find_learning_rate(
    config: Config | None = None,
    *,
    recipe: str | Recipe | None = None,
    loss: Any = None,
    augment: Callable[..., Any] | None = None,
    model: Any = None,
    **settings: Any,
) -> "RateTest":
    """Trains as `train` would for up to 100 updates, at a rising rate, and suggests a rate.

    It takes `train`'s arguments and touches no run. Your own `model` keeps its weights.

    Returns:
        The `suggestion` for `initial_learning_rate`, the `rates` and `losses`, and the `plot`.
    """
    request = requests.settle(
        config, recipe, settings, dict(loss=loss, augment=augment, model=model)
    )
    if not request.recipe.classifies or request.config.dry_run:
        what = "--dry_run" if request.config.dry_run else f"the {request.recipe.name} recipe"
        raise UsageError(f"The learning-rate test does not go with {what}. Leave one out.")
    if request.config.probe and request.config.epochs == 1:
        raise UsageError(
            "This run's only epoch is the probe's, which has no learning rate. Give --epochs 2 or "
            "more."
        )

    class Found(Exception):
        """Skips what a recipe does with a finished run."""

    def start(config: Config, *_: Any, **__: Any) -> NoReturn:
        from kcv_train.training.tools import lr_finder

        raise Found(lr_finder.run(request.origin, config, request.extras(), request.among))

    try:
        request.carried_out_by(start)
    except Found as found:
        return found.args[0]
    raise AssertionError("The recipe never trained.")
