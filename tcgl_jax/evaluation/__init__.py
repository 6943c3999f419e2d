"""Classification and retrieval metrics and their statistics, computed from NumPy arrays."""
