"""The few layers that a vision transformer needs beyond Keras's own."""

from typing import Any

import keras
import numpy as np
from keras import ops

Tensor = Any
_registered = keras.saving.register_keras_serializable("kcv_train")


def bicubic_matrix(old: int, new: int) -> np.ndarray:
    """Returns the [new, old] matrix of PyTorch's bicubic resize, which pretrained positions expect.

    Its kernel has a = -0.75 and repeats the edge; Keras's has -0.5.
    """
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((new, old), "float32")
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1).astype(int)), weights)
    return matrix


def _sincos(rows: int, columns: int, width: int) -> np.ndarray:
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4)
    y, x = (axis.reshape(-1, 1) * frequencies for axis in np.mgrid[:rows, :columns])
    return np.concatenate([np.sin(x), np.cos(x), np.sin(y), np.cos(y)], 1).astype("float32")


def erf_gelu(x: Tensor) -> Tensor:
    wide = ops.cast(x, keras.backend.result_type(x.dtype, "float32"))
    # LiteRT's converter recognises this form, and makes it one operation.
    return ops.cast((wide * 0.5) * (ops.erf(wide * 0.5**0.5) + 1.0), x.dtype)


def _device_kind() -> str:
    """Returns "cpu", "gpu" or "tpu": the best that TensorFlow or JAX sees."""
    return keras.distribution.list_devices()[0].partition(":")[0]


def _has_fused_attention() -> bool:
    """Returns whether `ops.dot_product_attention` can reach a kernel that beats plain products.

    It does on PyTorch, and through cuDNN on JAX. TensorFlow has none. On a TPU Keras tries a kernel
    for multiples of 128 tokens, and logs a traceback for each layer that it does not fit.
    """
    backend = keras.backend.backend()
    return backend == "torch" or (backend == "jax" and _device_kind() == "gpu")


@_registered
class Tokens(keras.Layer):
    """Turns a grid of patches into a sequence with positions, after a class token if there is one.

    Learned positions are stored for `grid` and interpolated for any other; None means sine-cosine.
    """

    def __init__(self, grid: tuple[int, int] | None, class_token: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.grid = (grid[0], grid[1]) if grid else None
        self.class_token = class_token

    def build(self, shape: tuple[int, ...]) -> None:
        if self.grid:
            normal = keras.initializers.RandomNormal(stddev=0.02)
            self.positions = self.add_weight((*self.grid, shape[-1]), normal, name="positions")
        if self.class_token:
            self.token = self.add_weight((shape[-1],), "zeros", name="class_token")
        if self.class_token and self.grid:
            self.token_position = self.add_weight((shape[-1],), "zeros", name="class_position")

    def call(self, patches: Tensor) -> Tensor:
        _, rows, columns, width = patches.shape
        x = ops.reshape(patches, (-1, rows * columns, width))
        x = x + ops.cast(self._positions(rows, columns, width), x.dtype)
        if not self.class_token:
            return x
        token = ops.add(self.token, self.token_position) if self.grid else self.token
        return ops.concatenate([ops.zeros_like(x[:, :1]) + token, x], axis=1)

    def _positions(self, rows: int, columns: int, width: int) -> Tensor:
        if not self.grid:
            return ops.convert_to_tensor(_sincos(rows, columns, width))
        table = ops.cast(ops.reshape(self.positions, (-1, width)), "float32")
        if self.grid == (rows, columns):
            return table
        matrices = map(bicubic_matrix, self.grid, (rows, columns))
        return ops.matmul(ops.convert_to_tensor(np.kron(*matrices)), table)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], shape[1] * shape[2] + (1 if self.class_token else 0), shape[3]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "grid": self.grid, "class_token": self.class_token}


@_registered
class Attention(keras.Layer):
    """Self-attention over fused queries, keys and values, each grouped by head. No weights."""

    def __init__(self, heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads = heads

    def call(self, qkv: Tensor) -> Tensor:
        return self.attend(*ops.split(qkv, 3, -1))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        queries, depth = q.shape[1], q.shape[2] // self.heads
        q, k, v = (ops.reshape(x, (-1, x.shape[1], self.heads, depth)) for x in (q, k, v))
        if queries > 1 and _has_fused_attention():
            flash = keras.config.is_flash_attention_enabled()
            x = ops.dot_product_attention(q, k, v, flash_attention=flash)
        else:
            q = ops.transpose(q * depth**-0.5, (0, 2, 1, 3))
            weights = ops.softmax(ops.matmul(q, ops.transpose(k, (0, 2, 3, 1))))
            x = ops.transpose(ops.matmul(weights, ops.transpose(v, (0, 2, 1, 3))), (0, 2, 1, 3))
        return ops.reshape(x, (-1, queries, self.heads * depth))

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return *shape[:2], shape[2] // 3

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "heads": self.heads}


@_registered
class CrossAttention(Attention):
    """Attention of queries over other tokens' fused keys and values."""

    def call(self, inputs: Tensor) -> Tensor:
        return self.attend(inputs[0], *ops.split(inputs[1], 2, -1))

    def compute_output_shape(self, shapes: Any) -> tuple[int, ...]:
        return tuple(shapes[0])


@_registered
class Query(keras.Layer):
    """Gives one learned token for each sequence, whatever it holds."""

    def build(self, shape: tuple[int, ...]) -> None:
        normal = keras.initializers.TruncatedNormal(stddev=shape[-1] ** -0.5)
        self.token = self.add_weight((shape[-1],), normal, name="token")

    def call(self, x: Tensor) -> Tensor:
        return ops.zeros_like(x[:, :1]) + self.token

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], 1, shape[2]


@_registered
class ExactGelu(keras.Layer):
    """GELU. TensorFlow's and JAX's own use `erfc`, which is slow on a CPU, most in 16 bits."""

    def call(self, x: Tensor) -> Tensor:
        if keras.backend.backend() == "torch" or _device_kind() != "cpu":
            return ops.gelu(x, approximate=False)
        return erf_gelu(x)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


@_registered
class LayerScale(keras.Layer):
    """Multiplies each channel by a learned factor, which starts small."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.gamma = self.add_weight((shape[-1],), keras.initializers.Constant(1e-5), name="gamma")

    def call(self, x: Tensor) -> Tensor:
        return x * self.gamma

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


@_registered
class TokenPooling(keras.Layer):
    """Gives the "average" token, the class "token", the mean of the "patches", or "both"."""

    def __init__(self, mode: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mode = mode

    def call(self, x: Tensor) -> Tensor:
        if self.mode == "both":
            return ops.concatenate([x[:, 0], ops.mean(x[:, 1:], axis=1)], axis=-1)
        if self.mode == "patches":
            return ops.mean(x[:, 1:], axis=1)
        return x[:, 0] if self.mode == "token" else ops.mean(x, axis=1)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], shape[2] * (2 if self.mode == "both" else 1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mode": self.mode}
