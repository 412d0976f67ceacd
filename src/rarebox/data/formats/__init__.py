"""One module for each annotation format. File ids and other box forms go no further than these."""
