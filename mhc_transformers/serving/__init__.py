"""Shipping a trained model: merging, pruning, exporting, and serving it in vLLM."""
