"""Progressive resolution, and runs that leave their augmentation to the device."""

import keras
import numpy as np
import pytest

from kcv_train import Config, UsageError
from kcv_train.training import learning_rate
from kcv_train.training.plan import Phases


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (dict(train_image_size=160), [((160, 160), 0)]),
        (dict(progressive_sizes="96,160"), [((96, 96), 0), ((160, 160), 3), ((224, 224), 6)]),
        (dict(progressive_sizes=96, probe=True), [((96, 96), 1), ((224, 224), 5)]),
        (
            dict(progressive_sizes=100, progressive_epochs=8, image_size="150x200"),
            [((75, 100), 0), ((150, 200), 8)],
        ),
    ],
)
def test_the_stages(settings, expected):
    config = Config(epochs=10, **settings)
    assert Phases.of(config).sizes == expected
    assert (
        learning_rate.callbacks(config, Phases.of(config))[-1].start_from_epoch == expected[-1][1]
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(progressive_sizes="8,16"), "each must be smaller"),
        (dict(progressive_sizes="8,12"), "needs an epoch of its own"),
        (dict(progressive_sizes=8, progressive_epochs=2), "needs an epoch of its own"),
        (dict(progressive_sizes=8, learning_rate_schedule="ReduceOnPlateau"), "only a limit"),
        (dict(progressive_epochs=1), "an epoch for each of the 0"),
    ],
)
def test_impossible_stages_are_refused_before_anything_is_written(
    train, tmp_path, changes, message
):
    with pytest.raises(UsageError, match=message):
        train(**changes)
    assert not list(tmp_path.iterdir())


class Sides(keras.callbacks.Callback):
    """Notes the side of each step's images, and may interrupt the run."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.seen, self._stop_at = [], stop_at

    def on_train_begin(self, logs=None):
        fetch = self.model.next_batch

        def next_batch(iterator):
            batch = fetch(iterator)
            if hasattr(batch[0], "drawn"):  # Validation batches have none.
                if len(self.seen) == self._stop_at:
                    raise ZeroDivisionError
                self.seen.append(batch[0].images.shape[1])
            return batch

        self.model.next_batch = next_batch


@pytest.mark.also_on_jax
def test_a_run_grows_its_images_and_resumes_exactly_with_augmentation_on_the_device(train, capsys):
    same = dict(progressive_sizes=10, augment_on="device", cache="ram", checkpoint_every_steps=2)
    sides = Sides()
    whole = train(**same, run_dir="whole", callbacks=[sides])
    assert sides.seen == [10] * 6 + [16] * 6
    told = capsys.readouterr().err
    assert "10x10 from epoch 1, 16x16 from epoch 2" in told and told.count("48 train images") == 1
    assert whole.model.input_shape == (None, 16, 16, 3)
    assert not [x for x in whole.model.layers if type(x).__module__ == "kcv_train.layers"]

    with pytest.raises(ZeroDivisionError):
        train(**same, run_dir="cut", callbacks=[Sides(stop_at=5)])
    resumed = train(**same, run_dir="cut", callbacks=[sides := Sides()])
    assert sides.seen == [10] * 2 + [16] * 6
    np.testing.assert_equal(resumed.model.get_weights(), whole.model.get_weights())

    on_host = train(**{**same, "augment_on": "host"}, run_dir="host")
    assert on_host.history["loss"] == pytest.approx(whole.history["loss"], rel=1e-5)

    train(**same, run_dir="whole", epochs=6, callbacks=[sides := Sides()])
    assert sides.seen == [16] * 24  # A longer run does not go back.


def test_the_rate_is_not_lowered_before_the_full_size():
    stages = dict(progressive_sizes=96, progressive_epochs=20)
    config = Config(learning_rate_schedule="ReduceOnPlateau", **stages)
    lowering = learning_rate.callbacks(config, Phases.of(config))[0]
    model = keras.Sequential()
    model.compile(keras.optimizers.SGD(1.0))
    lowering.set_model(model)
    seen = []
    for epoch in range(31):
        lowering.on_epoch_end(epoch, {"val_loss": 1.0})
        seen.append(float(model.optimizer.learning_rate))
    assert seen == pytest.approx([1.0] * 30 + [0.1])
