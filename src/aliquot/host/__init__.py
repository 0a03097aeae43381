"""One machine's file tree, programs, kernel and PCI bus."""
