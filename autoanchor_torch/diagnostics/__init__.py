"""Reports, advice, sweeps and plots: what anchors do to the labels, and what to change."""
