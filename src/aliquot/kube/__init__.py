"""The API server: informer, work queue, lease and events."""
