"""The `autoanchor` command."""
