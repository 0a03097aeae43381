"""MPS on a node: the agent plans, and a pod of its own runs the control daemon."""
