"""Derives rows, ranks and statistics from run records, without torch."""
