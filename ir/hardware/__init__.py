"""What a GPU offers, as data: the limits and speeds of each target, and its instructions."""
