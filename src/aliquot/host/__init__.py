"""The operating system: packages, kernel, systemd and the container runtime."""
