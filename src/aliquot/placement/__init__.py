"""Pure decisions: what fits, which is best and whom to preempt."""
