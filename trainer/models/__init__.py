"""The torch networks, each with its settings. They read tensors, and know no bundle."""
