"""The public functions, each of which checks its arguments and joins the parts below it."""
