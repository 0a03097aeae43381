"""The Python side of the limiter: grant files, usage records and starting a tenant."""
