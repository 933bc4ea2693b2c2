"""Each test fails if TensorFlow or a companion changes a private name that we rely on."""

import numpy as np
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorflow.python.eager import context

from kcv_train._compat import tensorflow_internals as internals


def test_the_memory_optimiser_is_off_only_inside_the_block():
    def is_off():
        stored = context.context().function_call_options.config_proto_serialized
        rewrites = tf.compat.v1.ConfigProto.FromString(stored).graph_options.rewrite_options
        return rewrites.memory_optimization == rewrites.NO_MEM_OPT

    with internals.sums_in_fixed_order():
        assert is_off() and tf.function(lambda: tf.add(1, 2))() == 3
    assert not is_off()


def test_the_barrier_reaches_xla_and_keeps_values():
    function = tf.function(lambda x: internals.optimization_barrier(x + 1)[0], jit_compile=True)
    assert function(tf.constant(1)) == 2
    assert "opt-barrier" in function.experimental_get_compiler_ir(tf.constant(1))("hlo")


def test_a_frozen_function_no_longer_follows_its_variable():
    weight = tf.Variable(2.0)
    function = tf.function(lambda x: x * weight).get_concrete_function(tf.TensorSpec([]))
    frozen = internals.freeze_variables(function)
    weight.assign(5.0)
    assert tf.nest.flatten(frozen(tf.constant(3.0))) == [6]


def test_tensorboard_takes_our_buckets_for_a_histogram(tmp_path):
    buckets = np.array([[0.0, 1.0, 4.0], [1.0, 2.0, 6.0]])
    with tf.summary.create_file_writer(str(tmp_path)).as_default(0):
        internals.write_histogram("weights", buckets)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert list(events.PluginTagToContent("histograms")) == ["weights"]
    assert np.array_equal(tf.make_ndarray(events.Tensors("weights")[0].tensor_proto), buckets)


def test_tfds_looks_at_no_bucket_inside_the_block(tmp_path, monkeypatch):
    from tensorflow_datasets.core.utils import gcs_utils

    (tmp_path / "file").touch()
    monkeypatch.setattr(gcs_utils, "gcs_path", lambda *parts: tmp_path)
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)  # Fails if the name is gone.
    with internals.tfds_without_gcs():
        assert gcs_utils.gcs_listdir("dataset_info") is None
    assert gcs_utils.gcs_listdir("other") == ["other/file"]
