"""Pure definitions: quantities, GPUs, shares, grants, config formats, labels and feature rules."""
