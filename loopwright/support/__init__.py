"""What every other folder may use: errors, limits, names, caches and the writing of users' files."""
