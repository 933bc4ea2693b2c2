"""Temperature scaling: fits the divisor of the logits that calibrates the probabilities."""

import numpy as np

from kcv_train.inference import metrics
from kcv_train.inference.outputs import Predictions

MIN_EXAMPLES = 50
MIN_MISTAKES = 5
LOWEST, HIGHEST = 0.1, 10.0


def fit_temperature(predictions: Predictions) -> tuple[float, str]:
    """Returns the temperature with the least cross-entropy, and a sentence that explains it."""
    if reason := _reason_not_to_fit(predictions):
        return 1.0, f"The temperature is left at 1: {reason}."
    fitted = f"Fitted on {len(predictions.labels):,} validation images"
    # The loss is convex in the inverse of the temperature, so its slope has at most one zero.
    if _slope(1 / LOWEST, predictions) <= 0:
        return LOWEST, f"{fitted} and held at its lower limit: the model is very underconfident."
    if _slope(1 / HIGHEST, predictions) >= 0:
        return HIGHEST, f"{fitted} and held at its upper limit: the model's confidence says little."
    from scipy.optimize import brentq

    inverse = brentq(_slope, 1 / HIGHEST, 1 / LOWEST, args=(predictions,), rtol=1e-5)
    return 1 / float(inverse), f"{fitted}."


def _reason_not_to_fit(predictions: Predictions) -> str | None:
    logits, labels = predictions.logits, predictions.labels
    if len(labels) < MIN_EXAMPLES:
        return f"a fit needs {MIN_EXAMPLES} validation images, and there are {len(labels)}"
    if not np.isfinite(logits).all():
        return "some of the model's outputs are not finite"
    if not (logits.any() if predictions.multi_label else np.ptp(logits, axis=1).any()):
        return "the model finds every class equally likely"
    wrong = (logits > 0) != (labels > 0) if predictions.multi_label else logits.argmax(1) != labels
    if not wrong.any():
        return "every validation image is classified correctly, so a fit would claim certainty"
    if (mistakes := int(wrong.sum())) < MIN_MISTAKES:
        return f"a fit needs {MIN_MISTAKES} validation mistakes, and the model makes {mistakes}"
    return None


def _slope(inverse: float, predictions: Predictions) -> float:
    """Returns the derivative of the summed loss with respect to 1 / temperature."""
    slope = 0.0
    for logits, truth in metrics.blocks(predictions):
        probabilities = metrics.probabilities(logits, predictions.multi_label, 1 / inverse)
        slope += float(((probabilities - truth) * logits).sum())
    return slope
