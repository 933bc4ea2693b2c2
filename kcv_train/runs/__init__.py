"""The only code that knows a run's files. Importing it loads neither Keras nor TensorFlow."""
