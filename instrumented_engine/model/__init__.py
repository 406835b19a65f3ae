"""Hugging Face models, run over packed batches through transformers' attention interface."""
