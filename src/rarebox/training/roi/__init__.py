"""Training the RoI head on pooled features, for every preset."""
