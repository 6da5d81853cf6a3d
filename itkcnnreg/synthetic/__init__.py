"""Generated specimens: for training, and with known truth for the demo and the benchmarks."""
