"""The residual streams inside a Transformers model: the connection, the layer, the stack and its plan."""
