"""Readers of class embeddings for zero-shot recognition, from attribute tables and word vectors."""
