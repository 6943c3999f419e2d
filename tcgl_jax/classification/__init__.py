"""Classifiers on precomputed video features: closed-form baselines, transductive few-shot, and trained TARN models."""
