"""Trains networks from recipes, and loads the trained weights."""

from bench.training.trainer import load_trained

__all__ = ["load_trained"]
