"""Fits a logistic regression to fixed features."""

import dataclasses

import numpy as np
from scipy import optimize

from kcv_train.training.tools.probe_problem import Problem, Progress, standardization

#: Penalties that are tried, strongest first, each starting from the solution before it.
_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
_FOLDS = 5
#: Beyond so many products of features and classes, one fold chooses the penalty.
_LARGE = 10**8


def fit(problem: Problem, progress: Progress = lambda _: None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel and the bias.

    The L2 penalty is the one with the lowest cross-validated loss. Only these examples take part,
    so the validation split stays unseen.
    """
    features = problem.inputs
    mean, spread = standardization(features)
    inputs = np.hstack([(features - mean) / spread, np.ones((len(features), 1), np.float32)])
    problem = dataclasses.replace(problem, inputs=inputs)
    order = np.argsort(problem.labels.argmax(1), kind="stable")
    fold_of = np.argsort(order) % _FOLDS
    folds = [held for n in range(_FOLDS) if (held := fold_of == n).any() and not held.all()]
    folds = folds[: 1 if features.size * problem.classes > _LARGE else None]
    losses, fits, done = np.zeros(len(_PENALTIES)), len(folds) * len(_PENALTIES) + 1, 0

    def report(step: str) -> None:
        progress(f"fit {done + 1}/{fits}, {step}")

    for held in folds:
        training, scored, solution = problem.subset(~held), problem.subset(held), None
        for index, penalty in enumerate(_PENALTIES):
            solution = solve(training, penalty, solution, report)
            for rows, targets in scored.blocks():
                each, _ = scored.loss(scored.inputs[rows] @ solution, targets)
                losses[index] += each @ scored.weights[rows]
            done += 1
    solution = solve(problem, _PENALTIES[int(losses.argmin())], None, report)
    kernel = solution[:-1] / spread[:, None]
    return kernel, solution[-1] - mean @ kernel


def solve(
    problem: Problem,
    penalty: float,
    start: np.ndarray | None = None,
    progress: Progress = lambda _: None,
) -> np.ndarray:
    """Minimises the mean loss plus penalty / 2 times the squares of all rows but the last."""
    inputs, fractions = problem.inputs, problem.weights / problem.weights.sum()
    shape, passes = (inputs.shape[1], problem.classes), 0

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal passes
        passes += 1
        solution = flat.reshape(shape)
        rounded, total, gradient = solution.astype(np.float32), 0.0, np.zeros(shape)
        for rows, targets in problem.blocks():
            progress(f"pass {passes}")
            losses, slopes = problem.loss(inputs[rows] @ rounded, targets)
            total += losses @ fractions[rows]
            gradient += inputs[rows].T @ (slopes * fractions[rows, None]).astype(np.float32)
        gradient[:-1] += penalty * solution[:-1]
        return total + penalty / 2 * np.sum(solution[:-1] ** 2), gradient.ravel()

    first = np.zeros(shape) if start is None else start
    options = {"maxiter": 100, "ftol": 1e-7}
    found = optimize.minimize(
        objective, first.ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return found.x.reshape(shape).astype(np.float32)
