"""The tf.data input pipeline."""
