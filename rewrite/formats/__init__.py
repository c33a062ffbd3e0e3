"""Reading and writing SavedModels, meta graphs, GraphDefs, checkpoints and ONNX."""
