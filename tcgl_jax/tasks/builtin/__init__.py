"""The built-in tasks. The registry imports every module of this package, and each module registers one task."""
