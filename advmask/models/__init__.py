"""Hugging Face sequence classifiers on the gated encoder."""
