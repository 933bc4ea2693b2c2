"""Trains from device memory on one device, and then in loops of steps on two."""

import json

import keras
import numpy as np
import tiny_train

import kcv_train


class Parts(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        images = self.model.resident.cached["images"]
        if keras.backend.backend() == "jax":
            parts = [shard.data[0] for shard in images.addressable_shards]
        else:
            parts = self.model.distribute_strategy.experimental_local_results(images)
        self.rows = [len(part) for part in parts]


def run(**settings):
    rng, parts = np.random.default_rng(0), Parts()
    pixels, labels = rng.integers(0, 256, (34, 12, 12, 3), np.uint8), np.arange(34) % 3
    history = kcv_train.train(
        data=(pixels[:25], labels[:25]), validation_data=(pixels[25:], labels[25:]),
        model_name="Tiny", model_kwargs={"dropout": 0, "batch_norm": False}, image_size=8,
        global_batch_size=8, epochs=2, precision="float32", scale_learning_rate=False,
        randaugment_rounds=0, cutmix_alpha=1.0, alternate_flips=True, cache="device", report=False,
        novelty=False, virtual_devices=2, callbacks=[parts], **settings,
    ).history  # fmt: skip
    return {"rows": parts.rows, "losses": history["loss"] + history["val_loss"]}


if __name__ == "__main__":
    from kcv_train.training import device_feed

    tiny_train.add_tiny_model()
    one = run(strategy="single", run_dir="one")
    device_feed.compiles_loop = lambda _: True
    print(json.dumps([one, run(run_dir="two")]))
