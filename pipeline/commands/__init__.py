"""What the commands print, and those of them that act on no store."""
