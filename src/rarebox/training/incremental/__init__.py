"""Incremental learning: new classes and corrections without the old images."""
