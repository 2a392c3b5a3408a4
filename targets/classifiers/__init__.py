"""The built-in target classifiers."""
