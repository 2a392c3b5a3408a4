"""The plugin interfaces and the configuration of a run."""
