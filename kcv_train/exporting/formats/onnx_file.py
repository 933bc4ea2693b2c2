"""ONNX, through tf2onnx."""

import json
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx

from kcv_train.errors import RunError
from kcv_train.exporting import conversion, serving
from kcv_train.exporting.formats import catalog

_OPSET = 17


def convert(stages: serving.Stages, job: conversion.Job) -> None:
    whole = stages.whole()

    @tf.function(autograph=False)
    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probabilities": whole(images, training=False)}

    model, _ = tf2onnx.convert.from_function(
        serve, [serving.IMAGES], opset=_OPSET, custom_op_handlers={"Erfc": (_erfc, [])}
    )
    if unknown := {node.op_type for node in model.graph.node if not _is_standard(node)}:
        raise RunError(
            f"ONNX has no form of this model's {', '.join(sorted(unknown))}. "
            "Use --format saved_model."
        )
    _name_axes(model.graph.input[0], "batch", "height", "width")
    _name_axes(model.graph.output[0], "batch")
    properties = catalog.attachments(job.metadata)
    properties["class_names"] = json.dumps(list(job.metadata["class_names"]))
    onnx.helper.set_model_props(model, properties)
    onnx.save(model, job.path, format="protobuf")


def _erfc(graph: Any, node: Any, name: str, args: Any) -> None:
    """TensorFlow's GELU calls erfc, which ONNX lacks: it is 1 - erf."""
    one = graph.make_const(f"{name}/one", np.array(1, np.float32))
    erf = graph.make_node("Erf", [node.input[0]], name=f"{name}/erf")
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _is_standard(node: onnx.NodeProto) -> bool:
    return onnx.defs.has(node.op_type, node.domain)


def _name_axes(value: onnx.ValueInfoProto, *names: str) -> None:
    for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
        axis.dim_param = name


def runner(path: str) -> conversion.Runner:
    options = onnxruntime.SessionOptions()
    # Idle threads would otherwise spin on every core while the next image is decoded.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda images: session.run(["probabilities"], {"images": images})[0]
