"""Fine-tunes a pretrained model, DINOv2-small by default, on your own images.

Result: 95.6% top-1 on 250 flower photos, after training on 1,000 others (one run).
Cost:   85 s on two CPU cores in bfloat16, with the weights already downloaded.
Run:    kcv-train train --data photos/
Note:   The first epoch is a linear probe, which fits only the classifier. On a CPU, that is the
        whole run. More --epochs train the backbone too; a GPU or TPU runs ten in all by default.
        See docs/reference/fine-tuning.md, and docs/benchmarks.md for the method.
"""

import dataclasses
import re

from kcv_train import recipe
from kcv_train.cli.main import main
from kcv_train.config import Config
from kcv_train.models import locate
from kcv_train.recipe import Recipe, Values
from kcv_train.runtime import machine

BACKBONE = "DINOv2_S14"


def adapt(given: Values, options: Values) -> Values:
    weights = given.get("pretrained", True)
    if not weights:
        return {**dataclasses.asdict(recipe.PLAIN.config), "model_name": "ResNet18"}
    model = given.get("model_name") or (BACKBONE if weights is True else None)
    described = (model or locate.model_hint(weights) or "").lower()
    hidden = given.get("gpus") == "cpu" or given.get("virtual_devices")
    defaults = {"model_name": model, "image_size": 224, "epochs": 10, "freeze": 0.0}
    if hidden or not machine.usable_accelerator():
        defaults |= {"epochs": 1, "freeze": 0.65, "image_size": 196 if "dino" in described else 224}
    if given.get("dense_layers") or not given.get("probe", True):
        defaults |= {"probe": False, "epochs": 10}
    if given.get("teacher") is not None:
        defaults["epochs"] = 10
    if re.search(r"(?<![a-z])vit|dino|deit|clip|siglip", described):
        defaults["initial_learning_rate"] = 5e-5
    return defaults


RECIPE = Recipe(
    name="finetune",
    config=Config(
        auto_settings=True,
        pretrained=True,
        probe=True,
        image_size=(196, 196),
        epochs=1,
        batch_size=32,
        optimizer="adamw",
        initial_learning_rate=5e-4,
        scale_learning_rate=False,
        warmup_hold_steps_percentage=0,
        layer_decay=0.85,
        weight_decay=0.05,
        clip_norm=1,
        label_smoothing=0,
        crop_style="torchvision",
        crop_area=(0.4, 1.0),
        randaugment_rounds=0,
        cutmix_alpha=0,
    ),
    adapt=adapt,
)

if __name__ == "__main__":
    main(RECIPE)
