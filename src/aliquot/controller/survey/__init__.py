"""One look at the cluster, for `aliquot status` and `aliquot why`, with the controller's own books."""
