"""The two attention modules, and the core, masks and batch description beneath them."""
