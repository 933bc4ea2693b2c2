"""Tells the user of settings that others make pointless. Scripts pass such ones, so no errors."""

from collections.abc import Collection

from kcv_train.config import Config
from kcv_train.utils import log

_WARM_UP = ("warmup_steps_percentage", "warmup_epochs", "warmup_learning_rate")
_POLICY = ("augment_policy", "randaugment_rounds", "randaugment_magnitude", "randaugment_rate")
_CROP = ("crop_area", "crop_aspect", "antialias")
_OF_SCHEDULES = {
    "warmup_hold_steps_percentage": ("CosineDecayWithWarmup",),
    "final_rate_fraction": ("CosineDecayWithWarmup", "Polynomial"),
    "polynomial_power": ("Polynomial",),
    "step_epochs": ("Step",),
    "step_factor": ("Step",),
}
_OF_GRADIENT_STEPS = (
    *_WARM_UP, *_POLICY, *_OF_SCHEDULES, "optimizer", "initial_learning_rate", "momentum",
    "learning_rate_schedule", "weight_decay", "layer_decay", "freeze", "clip_norm", "ema_decay",
    "crop_style", *_CROP, "horizontal_flip", "vertical_flip", "rot90",
    "color_jitter", "hue_jitter", "pca_lighting", "random_erasing", "cutmix_alpha", "mixup_alpha",
    "train_image_size", "gradient_accumulation_steps", "dropout", "augment", "loss",
    "batch_norm_batches", "augment_on", "nesterov", "weight_decay_mode", "decay_norms_and_biases",
)  # fmt: skip


def mention_idle(config: Config, given: Collection[str]) -> None:
    """`given` names the settings that the user gave, and "loss" or "augment" for their own."""
    schedule = config.learning_rate_schedule
    rules = [
        ([k for k, v in _OF_SCHEDULES.items() if schedule not in v], f"{schedule} does not use it"),
        (_WARM_UP * (schedule == "ReduceOnPlateau"), "ReduceOnPlateau has no warm-up"),
        (_WARM_UP[:1] * (config.warmup_epochs is not None), "`warmup_epochs` replaces it"),
        (
            ["unfreeze_epochs"] * (min(config.unfreeze_epochs, default=0) >= config.epochs),
            "the run ends first; give more --epochs",
        ),
        (["model_name"] * bool("model" in given and config.model_name), "`model` replaces it"),
        (
            ["validation_fraction"] * (config.validation_data is not None),
            "`validation_data` replaces it",
        ),
        (["nesterov"] * (config.optimizer != "sgd"), "it is for SGD"),
        (
            ["weight_decay_mode", "decay_norms_and_biases"] * (not config.weight_decay),
            "`weight_decay` is 0",
        ),
        (_CROP * (config.crop_style == "none"), "`crop_style` is none"),
        (_POLICY[2:] * (config.augment_policy == "trivial"), "TrivialAugment draws its own"),
        ([_POLICY[0], *_POLICY[2:]] * (not config.randaugment_rounds), "`randaugment_rounds` is 0"),
        (
            ["label_smoothing", "binary_cross_entropy"] * ("loss" in given),
            "your own loss replaces ours",
        ),
        (_POLICY * ("augment" in given), "your own augmentation replaces RandAugment"),
        (
            _OF_GRADIENT_STEPS * (config.probe and config.epochs == 1),
            "the only epoch is the probe's; give --epochs 2 or more",
        ),
    ]
    idle = {name: reason for names, reason in rules for name in names}
    for name in sorted(idle.keys() & set(given)):
        log.warn(f"`{name}` has no effect: {idle[name]}.")
    if config.augment_on == "device" and (steps := _host_only(config, given)):
        log.warn(f"Only erasing and mixing move to the device: `{steps[0]}` needs the host.")


def _host_only(config: Config, given: Collection[str]) -> list[str]:
    needs_host = {
        "augment": "augment" in given,
        "augment_policy": config.randaugment_rounds and config.augment_policy != "keras_cv",
        **{name: getattr(config, name) for name in ("color_jitter", "hue_jitter", "pca_lighting")},
    }
    return [name for name, on in needs_host.items() if on]
