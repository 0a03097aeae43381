"""MIG: the parts of a GPU, the layouts that users ask for, and the way from one layout to the next."""
