"""neighbor2seq: the hops of the features and of the training labels, and the hops bundle."""
