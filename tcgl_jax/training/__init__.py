"""Task-independent training: the loop, the train step, optimizers, checkpoints and metric logging."""
