"""GGUF files: finding them, describing them as a checkpoint, and repacking their blocks."""
