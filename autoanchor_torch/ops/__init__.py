"""Tensor operations: metrics, scoring and the anchor search. Nothing here imports model or dataset code."""
