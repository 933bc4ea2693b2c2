"""The names and versions by which our files are recognised. Imports no Keras."""

from kcv_train.errors import UsageError

#: Keras's own members of a `.keras` archive.
KERAS_CONFIG, KERAS_WEIGHTS = "config.json", "model.weights.h5"
#: The member that says what a run's model expects and how it scored. Keras passes over it.
NOTE, NOTE_VERSION = "kcv_train.json", 1
#: The name under which every format of export carries its description.
EXPORT, EXPORT_VERSION = "kcv_train_export.json", 1
#: Of a run's `config.json` and of its `results.json`.
RECORD_VERSION, RESULTS_VERSION = 1, 1


def require_version(found: int, known: int, what: str) -> None:
    if found > known:
        raise UsageError(
            f"{what} has format version {found}; this kcv_train reads up to {known}. Upgrade it."
        )
