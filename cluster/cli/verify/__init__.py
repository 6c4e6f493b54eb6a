"""`baton verify`: whether a saved reply is what the model gives for its request."""
