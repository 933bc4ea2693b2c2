"""Joins LiteRT models of one input and one output into a model that runs them in turn."""

from collections.abc import Sequence

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kcv_train.errors import RunError
from kcv_train.exporting.formats import litert_metadata


def chain(models: Sequence[bytes], size: Sequence[int]) -> bytes:
    """Returns the joined model. Its input has this height and width until it is resized."""
    first, *others = [schema.ModelT.InitFromPackedBuf(model, 0) for model in models]
    for model in others:
        _append(first, model)
    graph = first.subgraphs[0]
    graph.tensors[graph.inputs[0]].shape = [1, *size, 3]
    signature = schema.SignatureDefT()
    signature.signatureKey = "serving_default"
    signature.inputs = [_named(graph, graph.inputs[0], "images")]
    signature.outputs = [_named(graph, graph.outputs[0], "probabilities")]
    first.signatureDefs = [signature]
    # This replaces metadata that gives the oldest runtime for the first model's operators alone.
    litert_metadata.add(first)
    builder = flatbuffers.Builder(sum(map(len, models)) + 2**16)
    builder.Finish(first.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _append(whole: schema.ModelT, model: schema.ModelT) -> None:
    if len(model.subgraphs) > 1:
        raise RunError("A model with loops or branches cannot be exported as litert. Use onnx.")
    graph, (added,) = whole.subgraphs[0], model.subgraphs
    # The added model's input is dropped for the output so far. -1 stands for an absent input.
    places = {-1: -1, int(added.inputs[0]): int(graph.outputs[0])}
    for index, tensor in enumerate(added.tensors):
        if index not in places:
            places[index] = len(graph.tensors)
            tensor.buffer += len(whole.buffers)
            graph.tensors.append(tensor)
    for operator in added.operators:
        operator.opcodeIndex += len(whole.operatorCodes)
        for field in ("inputs", "outputs", "intermediates"):
            if (indices := getattr(operator, field)) is not None:
                setattr(operator, field, np.array([places[i] for i in indices], np.int32))
    graph.operators += added.operators
    graph.outputs = [places[added.outputs[0]]]
    whole.buffers += model.buffers
    whole.operatorCodes += model.operatorCodes


def _named(graph: schema.SubGraphT, index: int, name: str) -> schema.TensorMapT:
    entry = schema.TensorMapT()
    entry.name, entry.tensorIndex = name, index
    graph.tensors[index].name = name
    return entry
