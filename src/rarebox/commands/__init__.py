"""One function for each command. They neither print nor exit."""
