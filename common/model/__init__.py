"""The network itself: its architecture table, its weights file, and its ONNX graph."""
