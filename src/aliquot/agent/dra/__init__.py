"""The route by Dynamic Resource Allocation: GPUs go out in a ResourceSlice, and come back as claims."""
