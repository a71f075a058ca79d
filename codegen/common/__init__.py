"""What the printers of several languages share."""
