"""Loads, validates and wraps the classifier under attack."""
