"""Architectures and checkpoint loading. Models hold weights and call kernels; they import no tensor framework."""
