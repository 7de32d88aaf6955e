"""Runs workloads natively and under tools, for the benchmarks and the slow tests."""
