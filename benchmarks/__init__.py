"""Speed and detection benchmarks. docs/performance.md says how to run them."""
