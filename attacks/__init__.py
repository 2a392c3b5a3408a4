"""The built-in attacks. Each loads only when it is named."""
