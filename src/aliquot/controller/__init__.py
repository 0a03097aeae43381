"""What runs once per cluster."""
