"""Config keys with their defaults, and the loading, validation and migration of configs. Imports no JAX."""
