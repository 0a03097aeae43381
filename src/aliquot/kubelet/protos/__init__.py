"""The parts of the kubelet's protocols that we use. `dev/generate-stubs` writes the Python files."""
