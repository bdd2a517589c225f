"""The benchmark harness, shared by `moe-cpu bench` and the scripts in benchmarks/."""
