"""Adapters for foolbox and torchattacks."""
