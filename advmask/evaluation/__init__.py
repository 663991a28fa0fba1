"""Splits, metrics, rival detectors and the benchmark that compares them."""
