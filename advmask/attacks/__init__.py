"""Adversarial text: one greedy search, and small transformations that propose its edits."""
