"""Formats results as tables, figures and reports."""
