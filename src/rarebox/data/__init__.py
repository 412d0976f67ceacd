"""Labelled images: records, readers, repairs and splits. Nothing here imports torch."""
