"""The augmentation steps between the random crop and CutMix or MixUp, in order."""

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kcv_train.augment import boxes, draws, host, packed_pixels, pillow_ops, policies
from kcv_train.augment.stateless import Stateless
from kcv_train.config import Config
from kcv_train.errors import UsageError

#: The user's own `augment(image, seed)` or `augment(image)`.
Augment = Callable[..., tf.Tensor]
#: Each step's choices, by its name, with a row per image.
Drawn = dict[str, Any]

_POLICY_OPS = {"timm": policies.TIMM_OPS, "trivial": policies.TRIVIAL_OPS}
# The draws of the steps between RandAugment and erasing, which have no version for the device.
_HOST_ONLY = ("seed", "edits", "lighting")


class Steps:
    """Rotations and flips, the policy or the user's function, colour jitter, lighting and erasing.

    Nothing is drawn, traced or compiled for a step that is off.
    """

    def __init__(self, config: Config, augment: Augment | None = None) -> None:
        self._config = config
        self._augment = None if augment is None else _checked(augment, config.image_size)
        replaced = augment is not None or not config.randaugment_rounds
        self._policy = "" if replaced else config.augment_policy
        self._jitter = policies.jitter_ops(config.color_jitter, config.hue_jitter)

    def draw(self, seeds: list[tf.Tensor], count: int) -> Drawn:
        """Returns the choices for `count` images, from seven seeds."""
        config = self._config
        flip, own, policy, turn, jitter, lighting, erase = seeds
        drawn: Drawn = {}
        if config.horizontal_flip:
            drawn["flip"] = draws.flips(Stateless(flip), count)
        if config.vertical_flip or config.rot90:
            drawn["turns"] = draws.turns(Stateless(turn), count, config.vertical_flip, config.rot90)
        if self._augment:
            drawn["seed"] = tf.random.split(own, count, alg="philox")
        if self._policy == "keras_cv":
            rounds, magnitude = config.randaugment_rounds, config.randaugment_magnitude
            rate = config.randaugment_rate or draws.RATE
            drawn["ops"] = draws.rand_augment(Stateless(policy), count, rounds, magnitude, rate)
        if lists := self._draw_edits(policy, jitter, count):
            drawn["edits"] = tf.nest.map_structure(lambda *parts: tf.concat(parts, 1), *lists)
        if config.pca_lighting:
            drawn["lighting"] = policies.lighting(lighting, count, config.pca_lighting)
        if config.random_erasing:
            drawn["erased"] = boxes.erasures(erase, count, config.image_size, config.random_erasing)
        return drawn

    def _draw_edits(self, policy: tf.Tensor, jitter: tf.Tensor, count: int) -> list[policies.Edits]:
        config, lists = self._config, []
        if self._policy == "timm":
            rounds, magnitude = config.randaugment_rounds, config.randaugment_magnitude
            rate = config.randaugment_rate or policies.TIMM_RATE
            lists.append(policies.timm(policy, count, config.image_size, rounds, magnitude, rate))
        elif self._policy == "trivial":
            lists.append(policies.trivial(policy, count))
        if self._jitter:
            lists.append(policies.jitter(jitter, count, config.color_jitter, config.hue_jitter))
        return lists

    def apply_to_image(self, image: tf.Tensor, drawn: Drawn) -> tf.Tensor:
        """Rounds a cropped image to uint8, and does the steps up to the user's function, if any."""
        image = host.to_uint8(image)
        if not self._augment:
            return image
        turns = tf.nest.map_structure(lambda one: one[None], _only(drawn, "turns", "flip"))
        return self._augment(self.apply_to_batch(image[None], turns)[0], drawn["seed"])

    def apply_to_batch(self, images: tf.Tensor, drawn: Drawn) -> tf.Tensor:
        """Applies the draws that `split_by_stage` leaves for a batch to uint8 [N, H, W, 3]."""
        turns, edited = dict(drawn.get("turns", {})), _only(drawn, "ops", "edits", "lighting")
        if "flip" in drawn and not edited:
            turns["mirrored"] = drawn["flip"] ^ turns.get("mirrored", False)
        if turns:
            images = host.turn(images, turns)
        if edited:
            possible = _POLICY_OPS.get(self._policy, ()) + self._jitter
            fill = draws.MEAN_COLOUR if self._policy == "timm" else (0, 0, 0)
            with tf.device("CPU:0"):
                images = _edited(images, edited | _only(drawn, "flip"), possible, fill)
        return host.erase(images, drawn["erased"]) if "erased" in drawn else images


@packed_pixels.kernel
def _edited(
    images: tf.Tensor, drawn: Drawn, possible: tuple[policies.Edit, ...], fill: pillow_ops.Colour
) -> tf.Tensor:
    """Loops over the images, each with its own ops, inside one XLA call to save overhead."""

    def one(row: tuple[tf.Tensor, Drawn]) -> tf.Tensor:
        image, own = row
        flip = own.get("flip", tf.constant(False))
        if "ops" in own:
            ops, amounts = own["ops"]
            image, flip = host.rand_augment(image, ops, amounts, flip), tf.constant(False)
        if "edits" in own or "lighting" in own:
            image = pillow_ops.apply(
                image, own.get("edits"), own.get("lighting"), possible, fill, flip
            )
        return image

    unconverted = tf.autograph.experimental.do_not_convert(one)
    return tf.map_fn(unconverted, (images, drawn), fn_output_signature=tf.uint8)


def split_by_stage(drawn: Drawn, deferred: bool) -> tuple[Drawn, Drawn, Drawn]:
    """Returns the draws for each image as it is decoded, for the batch, and for the device."""
    first = (
        _only(drawn, "crop", "turns", "flip", "seed") if "seed" in drawn else _only(drawn, "crop")
    )
    movable = ("flip", "ops", "erased") if drawn.keys().isdisjoint(_HOST_ONLY) else ("erased",)
    last = _only(drawn, *movable) if deferred else {}
    return first, _only(drawn, *(drawn.keys() - first.keys() - last.keys())), last


def _only(drawn: Drawn, *names: str) -> Drawn:
    return {name: value for name, value in drawn.items() if name in names}


def _checked(augment: Augment, size: tuple[int, int]) -> Augment:
    """Wraps the user's function so that it takes a seed and returns uint8 of the input size."""
    if not callable(augment):
        raise UsageError(f"`augment` must be a function of an image. Received: {augment!r}.")
    second = list(inspect.signature(augment).parameters.values())[1:2]
    by_name = any(one.name == "seed" and one.kind != one.POSITIONAL_ONLY for one in second)
    positional = any(one.default is one.empty and one.kind < one.VAR_POSITIONAL for one in second)

    @tf.function  # With AutoGraph, so that the user may branch on a tensor.
    def traced(image: tf.Tensor, seed: tf.Tensor) -> Any:
        if by_name:
            return augment(image, seed=seed)
        return augment(image, seed) if positional else augment(image)

    def checked(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        result = traced(image, seed)
        if not tf.is_tensor(result) or not result.shape.is_compatible_with([*size, 3]):
            received = f"shape {result.shape}" if tf.is_tensor(result) else type(result).__name__
            raise UsageError(
                f"`augment` must return one image of the shape it was given, {(*size, 3)}, with "
                f"values in 0-255. Received: {received}. Use `image_size` to change the size."
            )
        result = tf.ensure_shape(result, [*size, 3], name="augment_must_keep_the_image_size")
        return host.to_uint8(tf.clip_by_value(tf.cast(result, tf.float32), 0.0, 255.0))

    return checked
