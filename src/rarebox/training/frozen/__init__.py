"""Training on the cached features of a frozen backbone."""
