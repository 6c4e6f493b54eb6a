"""The control plane: the leading ingress, the autoscaler, roles, weights and adapters."""
