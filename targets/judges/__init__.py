"""The built-in judges and their training recipes."""
