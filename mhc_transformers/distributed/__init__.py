"""Splitting a model across processes."""
