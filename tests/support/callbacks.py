import signal

import keras


class Stop(keras.callbacks.Callback):
    """Sends a signal from one hook's `nth` call, and counts steps across resumes."""

    def __init__(self, hook=None, nth=1, number=signal.SIGINT):
        super().__init__()
        self.hook, self.left, self.number, self.batches = hook, nth, number, []

    def get_state(self):
        return self.batches

    def set_state(self, state):
        self.batches = state

    def reach(self, hook):
        self.left -= hook == self.hook
        if hook == self.hook and self.left == 0:
            signal.raise_signal(self.number)

    def on_train_batch_end(self, batch, logs=None):
        self.batches.append([batch, logs["loss"]])
        self.reach("step")

    def on_test_batch_end(self, batch, logs=None):
        self.reach("validation")
