"""From images to detections, through torch or onnxruntime, whole or in tiles."""
