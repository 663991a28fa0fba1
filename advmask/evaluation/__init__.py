"""Rival detectors, and the benchmark that compares ours with them."""
