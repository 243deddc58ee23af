"""One module or package a stage. stages.yaml lists them, with their needs and their defaults."""
