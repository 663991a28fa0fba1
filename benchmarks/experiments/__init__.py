"""The jobs of `benchmarks.reproduce`."""
