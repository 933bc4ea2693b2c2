"""Small labelled pictures, and small classifiers made by hand."""

import numpy as np
from PIL import Image

PREPROCESSING = dict(
    image_size=(16, 16), resize_mode="crop", eval_crop=1.0, eval_interpolation="bicubic"
)
COLOURS = ("red", "green", "blue")


def write(path, channel, seed=0):
    """Noise in which one channel is stronger, on the left more than on the right."""
    rng = np.random.default_rng([channel, seed])
    pixels = rng.integers(0, 90, (20, 28, 3))
    pixels[..., channel] += np.linspace(160, 60, 28).astype(int)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path, "PNG")
    return path


def folders(root, names=COLOURS, count=2, seed=0):
    """A folder per class. Every fifth picture has the next class's colour, as a wrong label."""
    for channel, name in enumerate(names):
        channel = COLOURS.index(name) if name in COLOURS else channel
        for number in range(count):
            shown = (channel + (number % 5 == 4)) % 3
            write(root / name / f"{number:03}.png", shown, seed + 1000 * channel + number)
    return root


def mean_colour(policy="float32", activation="softmax"):
    """A model as a user might have saved it: class k's score is the mean of channel k, over 20."""
    import keras

    model = keras.Sequential(
        [
            keras.Input((16, 16, 3)),
            keras.layers.GlobalAveragePooling2D(dtype=policy),
            keras.layers.Dense(3, activation, dtype="float32"),
        ]
    )
    model.set_weights([np.eye(3) / 20, np.full(3, -4.0)])
    return model
