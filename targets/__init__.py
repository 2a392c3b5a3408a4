"""The built-in data sets, target classifiers and judges, with their training recipes."""
