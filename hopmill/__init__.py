"""What `pipeline` and `trainer` have in common. It imports neither."""
