"""Placing fractional pods: the books, the scheduler extender, and the loops around them."""
