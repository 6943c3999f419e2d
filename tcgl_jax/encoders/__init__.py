"""Video encoders: the `Encoder` base class, its implementations, the registry, and loading."""
