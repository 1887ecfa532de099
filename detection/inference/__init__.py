"""From a trained network to boxes, drawings and result files."""
