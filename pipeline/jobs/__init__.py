"""What `run`, `plan`, `status` and `clean` do. Each returns the report that --json prints."""
