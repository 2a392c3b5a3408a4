"""Utilities that import no other layer."""
