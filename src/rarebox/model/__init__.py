"""The detector's parts and its folder on disk."""
