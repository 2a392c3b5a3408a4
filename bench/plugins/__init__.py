"""Finds and configures attacks, targets, suites and other plugins."""
