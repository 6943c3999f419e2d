"""The linear probe: L2-regularized multinomial logistic regression on frozen features."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from tcgl_jax.evaluation.classification import compute_cross_entropy
from tcgl_jax.utils.arrays import LinearHead, compute_logits

_PENALTY_GRID = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)
_DEFAULT_PENALTY = 0.01
_MAX_ITERATIONS = 500
_FOLD_COUNT = 4
# A lower bound on each channel's standard deviation, as a fraction of the mean over channels.
# Without it, standardization would amplify the noise in nearly constant channels.
_MIN_RELATIVE_STD = 0.01


def fit_linear_probe(features: np.ndarray, labels: np.ndarray, class_count: int, penalty: float) -> LinearHead:
    """Minimizes the mean cross-entropy plus `penalty / 2 * |kernel|^2` on standardized features, with L-BFGS.

    Args:
        features: An array [N, D].
        labels: Integer labels [N], in `range(class_count)`.
        class_count: The number of classes.
        penalty: The L2 regularization strength.

    Returns:
        The float32 `kernel` [D, class_count] and `bias` [class_count]. They include the standardization, so they apply
        to raw features.
    """
    example_count, feature_count = features.shape
    example_indices = np.arange(example_count)
    mean = features.mean(axis=0)
    std = features.std(axis=0)
    std = np.maximum(std, _MIN_RELATIVE_STD * std.mean() + 1e-12)
    standardized_features = ((features - mean) / std).astype(np.float64)

    def unflatten_params(flat_params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return flat_params[:-class_count].reshape(-1, class_count), flat_params[-class_count:]

    def compute_loss_and_gradient(flat_params: np.ndarray) -> tuple[float, np.ndarray]:
        kernel, bias = unflatten_params(flat_params)
        log_probabilities = log_softmax(standardized_features @ kernel + bias, axis=-1)
        loss = -log_probabilities[example_indices, labels].mean() + penalty / 2 * np.sum(kernel**2)
        logit_gradients = np.exp(log_probabilities)
        logit_gradients[example_indices, labels] -= 1
        kernel_gradient = standardized_features.T @ logit_gradients / example_count + penalty * kernel
        return loss, np.append(kernel_gradient, logit_gradients.mean(axis=0))

    initial_params = np.zeros((feature_count + 1) * class_count)
    solution = minimize(
        compute_loss_and_gradient, initial_params, jac=True, method="L-BFGS-B", options={"maxiter": _MAX_ITERATIONS}
    )
    kernel, bias = unflatten_params(solution.x)
    kernel = kernel / std[:, None]
    return {"kernel": kernel.astype(np.float32), "bias": (bias - mean @ kernel).astype(np.float32)}


def cross_validate_linear_probe(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray, penalty: float
) -> np.ndarray:
    """Evaluates a linear probe by 4-fold cross-validation, with each group in a single fold.

    Args:
        features: An array [N, D].
        labels: Integer labels [N].
        groups: The group of each example, [N].
        penalty: The L2 regularization strength.

    Returns:
        An array [N] that is 1 where the out-of-fold prediction is correct and 0 elsewhere. If there is only one group,
        it is all 0.
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    fold_indices = group_indices % _FOLD_COUNT
    folds = np.unique(fold_indices)
    is_correct = np.zeros(len(labels))
    if len(folds) < 2:
        return is_correct
    for fold in folds:
        is_held_out = fold_indices == fold
        head = fit_linear_probe(features[~is_held_out], labels[~is_held_out], labels.max() + 1, penalty)
        is_correct[is_held_out] = compute_logits(head, features[is_held_out]).argmax(axis=-1) == labels[is_held_out]
    return is_correct


def select_penalty(features: np.ndarray, labels: np.ndarray, class_count: int, train_count: int) -> float:
    """Selects the L2 regularization strength by validation loss.

    Args:
        features: An array [N, D] of `train_count` training examples, followed by the validation examples.
        labels: Integer labels [N], in `range(class_count)`.
        class_count: The number of classes.
        train_count: The number of training examples.

    Returns:
        The penalty at the first minimum of the validation loss, searching from the strongest to the weakest.
        Without validation examples it is 0.01.
    """
    if train_count >= len(labels):
        return _DEFAULT_PENALTY
    best_penalty = _DEFAULT_PENALTY
    best_loss = np.inf
    for penalty in _PENALTY_GRID:
        head = fit_linear_probe(features[:train_count], labels[:train_count], class_count, penalty)
        loss = compute_cross_entropy(compute_logits(head, features[train_count:]), labels[train_count:])
        if loss >= best_loss:  # Stopping early also skips the weakest penalties, which are the slowest to fit.
            break
        best_penalty = penalty
        best_loss = loss
    return best_penalty
