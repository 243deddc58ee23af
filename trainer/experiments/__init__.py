"""From a user's options to a finished run or search: `trainer fit` and `trainer tune`."""
