"""A model as one ONNX file: making it, checking it and running it."""
