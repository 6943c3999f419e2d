"""Encoders with published weights, which users select by name. Each module registers its own names."""
