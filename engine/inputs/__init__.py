"""What a sequence needs besides blocks before it can be computed: its adapter, and its images' features."""
