"""KoboldAI's dialect."""
