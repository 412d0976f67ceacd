"""Offline augmentation: the crops, flips and mosaics whose features are computed."""
