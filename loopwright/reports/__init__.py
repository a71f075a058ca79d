"""What `tune` and `compare` leave behind: JSON documents, and the tables, figures and page made from them."""
