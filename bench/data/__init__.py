"""Reads a user's images, matches them to a model, and keeps a copy of those that a run attacked."""
