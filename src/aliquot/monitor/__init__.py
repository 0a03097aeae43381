"""Who uses what: snapshots of a node, as metrics and as the `top` view."""
