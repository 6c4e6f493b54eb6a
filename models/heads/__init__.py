"""Trained drafters. Each is one more layer, which reads the model's hidden states and tells the token after next."""
