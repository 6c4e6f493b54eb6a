"""Model families, their layers and their loading. They call kernels, and import no tensor framework."""
