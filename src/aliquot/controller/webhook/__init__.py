"""The admission webhook for GPU pods, and its certificates."""
