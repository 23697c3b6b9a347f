"""Speed, memory and accuracy, measured as docs/benchmarks.md describes."""
