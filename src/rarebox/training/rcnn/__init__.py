"""Training the paper's detector end to end."""
