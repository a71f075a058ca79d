"""Writing a schedule for other projects, with a folder for each format."""
