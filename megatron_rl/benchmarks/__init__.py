"""The benchmarks behind `megatron-rl bench`."""
