"""Divides a model into the blocks that freezing and layer-wise learning rates count."""

import collections
import re

import keras

from kcv_train._compat import keras_internals
from kcv_train.models import registry
from kcv_train.models.surgery import heads

Block = list[keras.Layer]


def blocks(model: keras.Model) -> tuple[list[Block], Block]:
    """Returns the backbone's blocks, from the input on, and the head's layers.

    A block ends where the whole signal passes through one tensor, so a residual branch is never
    split. Norms stay with the convolution before them.
    """
    head = heads.layers_of(model)
    seen = {id(layer) for layer in head}
    backbone: list[Block] = []
    # A user's model may name its layers as any family does.
    block_name = "|".join(filter(None, (family.block_pattern for family in registry.FAMILIES)))
    last_name = None
    for segment in _segments(model):
        segment = [layer for layer in dict.fromkeys(segment) if id(layer) not in seen]
        seen.update(map(id, segment))
        if not segment:
            continue
        name = (found := re.match(block_name, segment[0].name)) and found[0]
        continues = name == last_name if name else not _has_kernel(segment)
        if backbone and (continues or not _has_kernel(backbone[-1])):
            backbone[-1].extend(segment)
        else:
            backbone.append(segment)
        last_name = name
    return backbone, head


def _has_kernel(block: Block) -> bool:
    return any("kernel" in weight.name for layer in block for weight in layer.weights)


def _children(layer: keras.Layer) -> Block:
    return [x for x in keras_internals.sublayers(layer) if x.weights]


def _owners(layer: keras.Layer) -> Block:
    """Returns the layers in this one, itself included, that hold weights of their own."""
    children = _children(layer)
    theirs = {id(weight) for child in children for weight in child.weights}
    own = [layer] if any(id(weight) not in theirs for weight in layer.weights) else []
    return own + [owner for child in children for owner in _owners(child)]


def _segments(layer: keras.Layer) -> list[Block]:
    if isinstance(layer, keras.Function):
        return _graph_segments(layer)
    children = _children(layer)
    repeats = collections.Counter(type(child) for child in children if _children(child))
    if isinstance(layer, keras.Model) or max(repeats.values(), default=0) > 1:
        own = [owner for owner in _owners(layer)[:1] if owner is layer]
        return [own, *(segment for child in children for segment in _segments(child))]
    return [_owners(layer)]


def _graph_segments(model: keras.Function) -> list[Block]:
    calls = keras_internals.calls_in(model)
    uses = collections.Counter(id(x) for _, inputs, _ in calls for x in inputs)
    segments: list[Block] = []
    pending: Block = []
    live = {id(x) for x in model.inputs}
    for operation, inputs, outputs in calls:
        uses.subtract(id(x) for x in inputs)
        live = {x for x in live | {id(y) for y in outputs} if uses[x] > 0}
        if isinstance(operation, keras.Layer) and operation.weights:
            pending.append(operation)
        if len(live) <= 1 and pending:
            alone = len(pending) == 1
            segments += (
                _segments(pending[0]) if alone else [[o for x in pending for o in _owners(x)]]
            )
            pending = []
    return [*segments, [owner for layer in pending for owner in _owners(layer)]]
