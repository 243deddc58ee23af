"""What a trained run gives: scores, predictions, a comparison with others, and a report."""
