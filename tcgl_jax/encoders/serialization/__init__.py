"""The stored form of encoders, the export file format, and the import of PyTorch checkpoints."""
