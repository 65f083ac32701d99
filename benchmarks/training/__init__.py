"""Training benchmarks: how the anchors change mAP. docs/training.md has the results."""
