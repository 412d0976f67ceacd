"""From DATA arguments to a `Dataset`. `load.py` lists the steps in order."""
