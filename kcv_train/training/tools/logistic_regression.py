"""Fits a linear classifier to fixed features. NumPy and SciPy only."""

import numpy as np
from scipy import optimize, special

#: Penalties that are tried, strongest first, each starting from the solution before it.
_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
_FOLDS = 5
#: Beyond so many products of features and classes, one fold chooses the penalty.
_LARGE = 10**8


def fit(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, binary: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel and bias of a logistic regression on `labels`, [examples, classes].

    The L2 penalty is the one with the lowest cross-validated loss. Only these examples take part,
    so the validation split stays unseen.

    Args:
        binary: Score each class with a sigmoid, not all with a softmax.
    """
    mean, spread = features.mean(0), features.std(0)
    spread = np.maximum(spread, 0.1 * spread.mean()) + 1e-12  # Keeps dead units quiet.
    inputs = np.hstack([(features - mean) / spread, np.ones((len(features), 1), np.float32)])
    order = np.argsort(labels.argmax(1), kind="stable")
    folds = (np.argsort(order) % _FOLDS)[None] == np.arange(_FOLDS)[:, None]
    folds = [held for held in folds if held.any() and not held.all()]
    losses = np.zeros(len(_PENALTIES))
    for held in folds[: 1 if features.size * labels.shape[1] > _LARGE else None]:
        data, solution = (inputs[~held], labels[~held], weights[~held]), None
        for index, penalty in enumerate(_PENALTIES):
            solution = solve(*data, binary, penalty, solution)
            losses[index] += _loss(inputs[held] @ solution, labels[held], binary)[0] @ weights[held]
    solution = solve(inputs, labels, weights, binary, _PENALTIES[int(losses.argmin())])
    kernel = solution[:-1] / spread[:, None]
    return kernel, solution[-1] - mean @ kernel


def solve(
    inputs: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    binary: bool,
    penalty: float,
    start: np.ndarray | None = None,
) -> np.ndarray:
    """Minimises the mean loss plus penalty / 2 times the squares of all rows but the last."""
    shape, fractions = (inputs.shape[1], labels.shape[1]), weights / weights.sum()

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        solution = flat.reshape(shape)
        losses, slopes = _loss(inputs @ solution.astype(np.float32), labels, binary)
        gradient = (inputs.T @ (slopes * fractions[:, None]).astype(np.float32)).astype(np.float64)
        gradient[:-1] += penalty * solution[:-1]
        return losses @ fractions + penalty / 2 * np.sum(solution[:-1] ** 2), gradient.ravel()

    first = np.zeros(shape) if start is None else start
    options = {"maxiter": 100, "ftol": 1e-7}
    found = optimize.minimize(
        objective, first.ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return found.x.reshape(shape).astype(np.float32)


def _loss(logits: np.ndarray, labels: np.ndarray, binary: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns each example's loss, and its gradient by the logits."""
    if binary:
        losses = np.logaddexp(0, logits) - labels * logits
        return losses.sum(1, dtype=np.float64), special.expit(logits) - labels
    logs = special.log_softmax(logits, 1)
    return -(labels * logs).sum(1, dtype=np.float64), np.exp(logs) - labels
