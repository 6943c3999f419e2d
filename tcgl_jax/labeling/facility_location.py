"""Selects representative items by greedy maximization of the facility location function."""

import numpy as np


def select_representatives(
    similarities: np.ndarray, coverage: np.ndarray, weights: np.ndarray, max_count: int
) -> list[int]:
    """Selects the candidates that most increase the weighted coverage of some items, with the lazy greedy algorithm.

    An item's coverage is its highest similarity with any selected candidate.

    Args:
        similarities: `[candidates, items]`.
        coverage: `[items]`, the coverage before any candidate is selected.
        weights: `[items]`, the nonnegative weight of each item.
        max_count: The maximum number of candidates to select.

    Returns:
        Indices of candidates, in order of selection. There are fewer than `max_count` if no other adds coverage.
    """
    selected_indices: list[int] = []
    gains = np.maximum(similarities - coverage, 0) @ weights
    updated_indices = set(range(len(similarities)))
    while len(selected_indices) < max_count:
        best_index = int(gains.argmax())
        if not gains[best_index] > 0:
            break
        # Gains only decrease, so a candidate that is still the best after its gain is updated is the best of all.
        if best_index in updated_indices:
            selected_indices.append(best_index)
            coverage = np.maximum(coverage, similarities[best_index])
            gains[best_index] = 0
            updated_indices.clear()
        else:
            gains[best_index] = np.maximum(similarities[best_index] - coverage, 0) @ weights
            updated_indices.add(best_index)
    return selected_indices
