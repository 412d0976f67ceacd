"""What describes a run and a model: settings, presets, methods and `model.json`. Nothing here imports torch."""
