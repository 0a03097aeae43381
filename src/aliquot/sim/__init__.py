"""Simulated GPU nodes."""
