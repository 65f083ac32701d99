"""Benchmarks, and the real trainers and generated data that they share with the tests."""
