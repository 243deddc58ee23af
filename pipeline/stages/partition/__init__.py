"""partition: splits the nodes into parts of about equal size that few edges cross."""
