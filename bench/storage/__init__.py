"""The stored formats and their migrations, without torch."""
