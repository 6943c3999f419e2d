"""Applies a model to a user's videos: checking, embedding, classifying and explaining them."""
