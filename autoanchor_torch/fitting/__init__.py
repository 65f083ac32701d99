"""The problem that anchors must solve for a trainer, its objective, and the refit."""
