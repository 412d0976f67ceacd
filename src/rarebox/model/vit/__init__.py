"""The parts of the frozen presets that come before the RoI head: a ViT, a dense proposer and mean RoI pooling."""
